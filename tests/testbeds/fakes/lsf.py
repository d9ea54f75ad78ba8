"""A fake of IBM Spectrum LSF 10.1, after its command reference."""

import os
import re
import shlex
import signal

from .scheduler import Job, Refused, Scheduler

REASONS = {
    "time": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "cancel": "TERM_OWNER: job killed by owner",
}
AMOUNT = r"\d+([KMGT]B?)?"
SECTION = rf"select\[[^]]+\]|rusage\[mem={AMOUNT}\]|span\[(hosts=1|ptile=\d+)\]"


def _reject(message):
    return Refused(f"{message}. Job not submitted.", 255)


class Lsf(Scheduler):
    """Where the real commands would retry for ever, these insist on LSB_NTRIES, so as not to hang a test."""

    commands = ("bhosts", "bjobs", "bkill", "bparams", "bqueues", "brequeue", "bsub", "lshosts", "lsid")
    queues = ("normal", "long")

    def give_up(self, call, message):
        if "LSB_NTRIES" not in call.environment:
            return Refused("fake: without LSB_NTRIES, the real command would now retry for ever", 99)
        return Refused(message, 255)

    def refuse_while_down(self, command, call):
        raise self.give_up(call, "LSF is down. Please wait ...\nbatch system daemon not responding")

    def bsub(self, call):
        options, command = call.parse("-H -r -rn -x", "-e -eo -G -gpu -J -M -n -o -oo -P -q -R -W")
        last = {option: values[-1] for option, values in options.items() if values}
        queue = last.get("-q", self.queues[0])
        if queue not in self.queues:
            raise _reject(f"{queue}: No such queue")
        if self.is_closed(queue):
            raise _reject(f"{queue}: Queue has been closed")
        for option, form in {"-n": r"\d+", "-M": AMOUNT, "-W": r"(\d+:)?\d+", "-gpu": r"num=\d+"}.items():
            if option in last and not re.fullmatch(form, last[option]):
                raise _reject(f"{last[option]}: Bad argument for option {option}")
        if not all(re.fullmatch(rf"(({SECTION}) ?)+", text) for text in options.get("-R", ())):
            raise _reject("Bad resource requirement syntax")
        if (cores := int(last.get("-n", 1))) > self.cpus:
            raise _reject("Too many tasks requested")
        # A command is run from its words; only a script on standard input is spooled.
        if not (script := shlex.join(command) or call.stdin).strip():
            raise _reject("No command is specified")
        name, indices = last.get("-J", script.splitlines()[-1]), [None]
        if array := re.fullmatch(r"(.*)\[(\d+)-(\d+)\]", name):
            name, indices = array[1], range(int(array[2]), int(array[3]) + 1)
            if not indices or indices[0] < 1:
                raise _reject("Bad job name")
            if indices[-1] > self.max_array:
                raise _reject("Job array index too large")
        if not self.has_room(len(indices)):
            raise self.give_up(call, f"User <{self.user}>: Pending job threshold reached. Job not submitted.")
        hours, _, minutes = last.get("-W", "0").rpartition(":")
        job = Job(
            name=name,
            queue=queue,
            script=script,
            cores=cores,
            seconds=(int(hours or 0) * 60 + int(minutes)) * self.minute,
            output=last.get("-oo") or last.get("-o", "/dev/null"),
            held="-H" in options,
            rerunnable="-r" in options,
            call=call,
        )
        self.add(job, indices)
        call.print(f"Job <{job.number}> is submitted to {'' if '-q' in last else 'default '}queue <{queue}>.")

    def launch(self, task):
        """A job starts in the folder of bsub, with its environment."""
        job = task.job
        return job.call.cwd, {
            **job.call.environment,
            "LSB_JOBID": str(job.number),
            "LSB_JOBINDEX": str(task.index or 0),
            "LSB_JOBNAME": self.fields(task)["job_name"],
            "LSB_QUEUE": job.queue,
            "LSB_DJOB_NUMPROC": str(job.cores),
            "LS_SUBCWD": job.call.cwd,
        }

    def signals(self, cause):
        """At its run limit a job is only warned, and killed ten minutes later; here, three seconds."""
        killing = [(0, signal.SIGINT), (1, signal.SIGTERM), (2, signal.SIGKILL)]
        if cause == "time":
            return [(0, signal.SIGUSR2), *((delay + 3, number) for delay, number in killing)]
        return killing

    def deliver(self, task, output):
        job, code = task.job, task.process.returncode
        outcome = f"Exited with exit code {code}." if code or task.cause else "Successfully completed."
        report = [f"Sender: LSF System <lsfadmin@{self.host}>", "", REASONS.get(task.cause, ""), outcome, ""]
        name = job.output.replace("%J", str(job.number)).replace("%I", str(task.index or 0))
        with open(os.path.join(job.call.cwd, name), "w") as log:
            log.write("\n".join([*report, "The output (if any) follows:", "", output]))

    def fields(self, task):
        job = task.job
        if task.state == "ended":
            state = "EXIT" if task.cause or task.process.returncode else "DONE"
        else:
            state = "RUN" if task.state == "running" else "PSUSP" if job.held else "PEND"
        waiting = {
            "PEND": "Job slot limit reached: 1 host;",
            "PSUSP": "Job was suspended by the user while pending;",
        }
        return {
            "jobid": str(job.number),
            "jobindex": str(task.index or 0),
            "stat": state,
            "queue": job.queue,
            "sub_cwd": str(job.call.cwd),
            "job_name": f"{job.name}[{task.index}]" if task.index else job.name,
            "exit_reason": REASONS.get(task.cause, "-") if state == "EXIT" else "-",
            "pend_reason": waiting.get(state, "-"),
        }

    def bjobs(self, call):
        options, _ = call.parse("-a -noheader -w", "-o")
        tasks = self.tasks("running") + self.tasks("pending") + self.tasks("ended") * ("-a" in options)
        if not tasks:
            raise Refused("No job found" if "-a" in options else "No unfinished job found", 255)
        text, _, delimiter = options.get("-o", ["jobid stat queue job_name"])[-1].partition("delimiter=")
        names, delimiter = text.lower().split(), delimiter.strip("'\"") or " "
        if unknown := set(names) - set(self.fields(tasks[0])):
            raise Refused(f"<{min(unknown)}> in the format string is not a valid field name.", 255)
        if "-noheader" not in options:
            call.print(delimiter.join(names).upper())
        call.print(*(delimiter.join(map(self.fields(task).get, names)) for task in tasks))

    def act(self, call, cause, verb):
        for id in call.arguments:
            if not (found := re.fullmatch(r"(\d+)(?:\[(\d+)\])?", id)):
                raise Refused(f"{id}: Illegal job ID.", 255)
            tasks = self.tasks("pending", "running") if id == "0" else self.find(*found.groups())
            if not tasks:
                call.fail(f"Job <{id}>: No matching job found", 255)
            elif all(task.state == "ended" for task in tasks):
                call.fail(f"Job <{id}>: Job has already finished", 255)
            else:
                call.print(f"Job <{id}> is being {verb}")
            for task in tasks:
                self.end(task, cause)

    def bkill(self, call):
        self.act(call, "cancel", "terminated")

    def brequeue(self, call):
        self.act(call, "requeue", "requeued")

    def lsid(self, call):
        call.print("IBM Spectrum LSF Standard 10.1.0.14, Apr 20 2023", "", "My cluster name is cluster1")

    def bparams(self, call):
        call.print(f"Default Queues:  {self.queues[0]}", "MBD_SLEEP_TIME used for calculations: 10 seconds")

    def bqueues(self, call):
        call.print("QUEUE_NAME      PRIO STATUS          MAX JL/U JL/P JL/H NJOBS  PEND   RUN  SUSP")
        for queue in self.queues:
            pending, running = (
                sum(t.job.queue == queue for t in self.tasks(s)) for s in ("pending", "running")
            )
            counts = f"{pending + running:5} {pending:5} {running:5}     0"
            call.print(f"{queue:15}  30  Open:Active       -    -    -    - {counts}")

    def bhosts(self, call):
        busy = self.busy_cores()
        status = "ok" if busy < self.cpus else "closed_Full"
        call.print("HOST_NAME          STATUS          JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV")
        call.print(f"{self.host:18} {status:15}    - {self.cpus:6} {busy:6} {busy:6}      0      0      0")

    def lshosts(self, call):
        call.print("HOST_NAME      type    model  cpuf ncpus maxmem maxswp server RESOURCES")
        call.print(f"{self.host:12} X86_64 Intel_E5  12.5 {self.cpus:5}  15.6G   3.9G    Yes (mg)")
