"""Forks with idle connections. The child works, collects garbage and exits normally."""

import gc
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from tests.support import clients

client = getattr(clients, sys.argv[1])(os.environ["DATABASE_URL"])
parents = set(client.at_once(3))

if (child := os.fork()) == 0:
    assert not parents & set(client.at_once(3))
    client.close()
    del client
    gc.collect()
    print("child ok")
    sys.exit()

assert os.waitpid(child, 0)[1] == 0
assert set(client.at_once(3)) == parents
client.close()
print("parent ok")
