"""Runs a program on a virtual GPU, keeps it from harming files, and says whether it fits.

A `planner` turns a `Request` into a `Plan`. It starts a `supervisor` process, which runs the
program under the file `guard`. `inside` runs in each of the program's Python processes, and sends
`evidence` back over the `channel`. `verdict` judges that. If the job doesn't fit, `answer` goes on
to its shortfall and its `remedies`. `views` show the result.
"""
