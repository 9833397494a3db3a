"""Takes a program to its end, by skipping the iterations of its loops that only repeat others.

Once a loop's iterations are alike, the plan works out the next one that will differ: the step at
which a condition such as `step % 500 == 0` turns, the largest batch, or the last iteration. It puts
the program into the state that it would have then, and lets it go on as written. What it can
neither run nor bound becomes a gap in the verdict.

course.py       starts all this, ends a plan that would take too long, and gives the result
tracer.py       finds the model's calls, the loops around them and the conditions inside those
loop.py         one loop: how far to skip in it, and the skip
repetition.py   whether a loop's iterations only repeat
run.py          what the whole run has shown so far
schedules.py    forecasts when a condition will turn
state.py        advances the program's counters, and extends what it gathers
feeds.py        lets an iterator or a DataLoader read ahead and skip
survey.py       measures batches, and keeps the largest
pace.py         estimates the card's time for what is skipped
branches.py     the user's branches that never ran, and whose turn can't be foreseen
improvement.py  keeps invented metrics from stopping a job early
effects.py      tells whether code that never ran might use the card
syntax.py       reads conditions and loops from the source
frames.py       reaches into a running frame
"""
