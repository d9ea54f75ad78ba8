"""An event loop whose clock jumps to the next timer, and on which processes can be paused and killed."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

_OWNER = contextvars.ContextVar("owner")


class Process:
    """Owns the tasks and callbacks that it starts, and all that those start."""

    def __init__(self, loop):
        self.alive = True
        self.tasks = {}
        self.parked = None
        """While it is paused, the callbacks that have come due."""
        self._loop = loop
        self._context = contextvars.Context()
        self._context.run(_OWNER.set, self)

    def at(self, when, callback, *arguments):
        self._loop.call_at(when, callback, *arguments, context=self._context)

    def later(self, seconds, callback, *arguments):
        self.at(self._loop.now + seconds, callback, *arguments)

    def start(self, work):
        return self._loop.create_task(work, context=self._context.copy())

    def pause(self):
        self.parked = self.parked or []

    def resume(self):
        self._loop.ready.extend(self.parked or ())
        self.parked = None

    def kill(self):
        """Its tasks unwind. Whatever leads out of a process must check `alive`, so that nobody sees that."""
        self.alive = False
        self.resume()
        for task in list(self.tasks):
            task.cancel()


class VirtualLoop(asyncio.AbstractEventLoop):
    def __init__(self):
        self.now = 1000.0
        self.ready = deque()
        self.errors = []
        self.processes = []
        self.thread_seconds = lambda: 0
        self._timers = []
        self._order = itertools.count()

    def process(self):
        self.processes.append(Process(self))
        return self.processes[-1]

    def run(self, task, seconds):
        """Run until the task ends, an error is noted, or the time is up. Then kill every process."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            end = self.now + seconds
            for _ in range(100_000):
                if task.done() or self.errors or self.now > end or not self._turn():
                    break
            else:
                self.errors.append(RuntimeError("something spins without waiting"))
        finally:
            while living := [process for process in self.processes if process.alive or process.tasks]:
                for process in living:
                    process.kill()
                while self.ready:
                    self._turn()
            asyncio._set_running_loop(outer)

    def _turn(self):
        self.now += 1e-6  # a real clock never stands still, and a timeout of 0 counts on that
        if self.ready:
            handle = self.ready.popleft()
        elif self._timers:
            when, _, handle = heapq.heappop(self._timers)
            if handle._cancelled or not handle._context[_OWNER].alive:
                return True
            self.now = max(self.now, when)
        else:
            return False
        if (parked := handle._context[_OWNER].parked) is not None:
            parked.append(handle)
        elif not handle._cancelled:
            handle._run()
        return True

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self.ready.append(handle := asyncio.Handle(callback, arguments, self, context))
        return handle

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def run_in_executor(self, executor, work, *arguments):
        """The work is done in one step, after a delay. A process that is killed meanwhile never does it."""

        async def thread():
            await asyncio.sleep(self.thread_seconds())
            try:
                return work(*arguments)
            finally:
                await asyncio.sleep(self.thread_seconds())

        return self.create_task(thread())

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, *, context=None, **options):
        context = context or contextvars.copy_context()
        tasks = context[_OWNER].tasks
        task = asyncio.Task(coro, loop=self, context=context)
        tasks[task] = None
        task.add_done_callback(tasks.pop, context=context)
        return task

    def call_exception_handler(self, context):
        if "handle" in context and context["handle"]._context[_OWNER].alive:
            self.errors.append(context["exception"])

    def get_debug(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass


def alive():
    """Whether the process that is running now has not been killed."""
    return _OWNER.get().alive
