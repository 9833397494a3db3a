"""Plans changes of a server's options. It fills any card, so its trace can't choose among them."""

from torchkeel.adapters.remedies.changes import Code
from torchkeel.plan.remedies.chooser import Changes
from torchkeel.plan.remedies.finder import MAX_PLANS, Finder


class ServerFinder(Finder):
    def _combine(self) -> None:
        """Each change alone; then, if none is enough, all of them on the same cards."""
        on_one_card = tuple(each for each in self._offers if each.code is not Code.SHARD)
        for change in on_one_card:
            self._try_and_shorten((change,))
        working = tuple(
            each
            for each in on_one_card
            if each.code is not Code.SHORTER_INPUT
            and (each,) in self._tried
            and not self._tried[(each,)].failure
        )
        if working[1:] and not self._has_an_answer():
            self._try_and_shorten(working)

    def _add_alternatives(self) -> None:
        """The fewest cards that are enough."""
        for change in self._offers:
            if change.code is Code.SHARD and self._try_and_shorten((change,)):
                return

    def _try_and_shorten(self, changes: Changes) -> bool:
        """A server that refuses its length tells which one it would take."""
        if len(self._tried) >= MAX_PLANS:
            return False
        plan = self._try(changes)
        shorter = [each for each in plan.offers if each.code is Code.SHORTER_INPUT]
        has_own = any(each.code is Code.SHORTER_INPUT for each in self._offers)
        if shorter and not (has_own or self._tried[changes].has_room):
            self._try(changes := (*changes, *shorter))
        return self._tried[changes].has_room

    def _has_an_answer(self) -> bool:
        return any(remedy.has_room for remedy in self._tried.values())
