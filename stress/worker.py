"""The process that `command` starts for one engine. Each line of its output is a JSON event."""

import faulthandler
import json
import resource
import sys

from . import cases, scaling, soak


def _send(**event):
    print(json.dumps(event), flush=True)


def _say(line):
    _send(line=line)


def main(engine, mode, plan):
    def run(case):
        _send(begins=case)
        result = cases.run(case, engine)
        _send(**result)
        return result

    faulthandler.enable()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 10_000), most))  # three for each loop
    cases.check_interpreter(engine)
    _say(f"engine {engine}, GIL off")
    todo = [cases.Case(*case) for case in plan.get("cases", ())]
    if mode == "scaling":
        _send(failures=scaling.measure(_say))
    elif mode == "soak":
        _send(failures=soak.rotate(todo, plan["seconds"], run, _say))
    else:
        for case in todo:
            if run(case)["failures"]:
                break


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], json.loads(sys.argv[3]))
