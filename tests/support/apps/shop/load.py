"""Sends requests from 32 threads through Django's WSGI handler, as a threaded server would."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.test import RequestFactory

application = get_wsgi_application()
connection.close()


def request(number):
    environ = RequestFactory().post(f"/place/{number}").environ
    with closing(application(environ, lambda status, headers: None)) as response:
        return b"".join(response)


with ThreadPoolExecutor(32) as executor:
    assert list(executor.map(request, range(640))) == [b"1", b"0"] * 320
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    assert not sys._is_gil_enabled()
print(connection.pool.shardpool.metrics().created)
