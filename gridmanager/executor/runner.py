"""Runs one task in its sandbox: `python runner.py TASK RESULT`. It is sent along, with cloudpickle."""

import sys
import traceback

import cloudpickle


def main(task: str, result: str) -> None:
    try:
        with open(task, "rb") as file:
            function, arguments, keywords = cloudpickle.load(file)
        outcome = cloudpickle.dumps((function(*arguments, **keywords), None))
    except BaseException as error:
        trace = traceback.format_exc()
        try:
            outcome = cloudpickle.dumps((error, trace))
            cloudpickle.loads(outcome)
        except Exception:
            outcome = cloudpickle.dumps((RuntimeError(repr(error)), trace))
    with open(result, "wb") as file:
        file.write(outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
