"""Follows the boot of a user's cloud image, and says early why one cannot be set up."""

import re

from penstock.vm.cloud_images import SET_UP_BEGUN, SET_UP_FAILED
from penstock.vm.guests import Guest, GuestError

_LOGIN_PROMPT = re.compile(r"^\S+ login: ", re.MULTILINE)
_NEEDS = "the image needs cloud-init with its NoCloud source"


class CloudGuest(Guest):
    """A fleet's guest that runs the user's image, with our tools first in its agent's PATH."""

    def is_up(self) -> bool:
        self._check_still_booting()
        console = self._console()
        if cause := console.partition(SET_UP_FAILED)[2].partition("\n")[0]:
            raise self.failure(f"cannot be set up, since{cause}; choose another image")
        # cloud-init runs the seed's commands before anybody may log in.
        if SET_UP_BEGUN not in console and _LOGIN_PROMPT.search(console):
            raise self.failure("booted without reading its seed")
        # The image's own agent may answer long before ours takes its place.
        return self._agent_answers() and self._finish_set_up()

    def failure(self, what: str, until: str | None = None) -> GuestError:
        if SET_UP_BEGUN not in self._console() and until is None:
            what = f"{what}; {_NEEDS}"
        return super().failure(what, until)
