"""A test module belongs to the suite that its `pytestmark` names, or else to the main one.

The mark is read from the module's text, as only the suite's own environment can import it.
"""

import functools
import re
from pathlib import Path

SUITES = ("main", "servers", "py314t", "interleaving", "packaging", "gevent", "apps")
_MARK = re.compile(rf"^pytestmark = \[?\s*pytest\.mark\.({'|'.join(SUITES)})\b", re.MULTILINE)


@functools.cache
def suite_of(module):
    found = _MARK.search(Path(module).read_text("utf-8"))
    return found[1] if found else "main"
