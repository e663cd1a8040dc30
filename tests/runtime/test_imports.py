"""Nothing imports once a pool exists: a child forked meanwhile would inherit the module's lock."""

from tests.support.threads import run_script

SCRIPT = """
import asyncio, gc, io, logging, socket, sys, threading, time, warnings
from contextlib import suppress
import shardpool
from shardpool import *
from shardpool.managers import sockets, streams

class Broken(Manager):
    def connect(self):
        return sys.no_such_name + "\\u00e9"

server = socket.create_server(("127.0.0.1", 0))
address, events = ("localhost", server.getsockname()[1]), []
logging.basicConfig(stream=io.StringIO(), level=logging.DEBUG)
warnings.simplefilter("always")
sys.stderr = io.StringIO()
options = dict(leak_timeout=0.01, min_total=1, reservoir=None, on_event=events.append)
budget = Budget(3, path=PATH)
pool = Pool(sockets.TCP(*address), budget=budget, max_total=1, **options)
async_pool = AsyncPool(streams.TCP(*address), budget=budget, **options)
plain, broken = Pool(sockets.TCP(*address), reservoir=Reservoir(2)), Pool(Broken())
keyed = KeyedPool(lambda key: Pool(sockets.TCP(*address), budget=budget))
workers = ThreadPool(2)

class Witness:
    def find_spec(self, name, *_):
        print(name)

sys.meta_path.insert(0, Witness())

async def use_awaiting():
    async with async_pool.acquire():
        await asyncio.to_thread(int)

pool.wait()
with pool.acquire(), suppress(PoolTimeout):
    pool.acquire(0.03)
pool.diagnose()
with suppress(AttributeError):
    broken.acquire()
plain.acquire().release()
plain.acquire()  # a leak
gc.collect()
keyed.acquire("key").release()
shardpool.run(use_awaiting())
workers.submit(use_awaiting).result()
list(workers.map(abs, range(3)))
job = workers.submit(Broken().connect)
job.add_done_callback(lambda job: job.result())  # which is logged, with its traceback
job.exception()
"b\\u00fccher.example".encode("idna")  # as a dial to such a host does
workers.shutdown()
shardpool.run(async_pool.close())
for each in pool, plain, broken, keyed:
    each.close()
assert "leak" in sys.stderr.getvalue() or "Warning" in sys.stderr.getvalue()
import colorsys  # which shows that the witness sees
"""


def test_nothing_is_imported_after_construction(tmp_path):
    script = tmp_path / "app.py"  # a file, so that tracebacks have source to show
    script.write_text(f"PATH = {str(tmp_path / 'db')!r}{SCRIPT}")
    assert run_script(f"import runpy; runpy.run_path({str(script)!r})") == "colorsys"
