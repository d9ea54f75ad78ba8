"""Fakes of PBS Professional and Torque, after their manual pages and the messages in their sources."""

import os
import re
import signal
from pathlib import Path

from .scheduler import Job, Refused, Scheduler

SERVER = "headnode.cluster.example.org"
SIZE = r"\d+[kmgt]?b"


def _record(title, attributes):
    """The long format, which breaks a line anywhere after 78 columns and continues it behind a tab."""
    lines = [title]
    for name, value in attributes.items():
        if value is not None:
            line = f"    {name} = {value}"
            lines += [line[:78], *(f"\t{line[start : start + 70]}" for start in range(78, len(line), 70))]
    return [*lines, ""]


class Pbs(Scheduler):
    commands = ("pbsnodes", "qdel", "qrerun", "qselect", "qstat", "qsub")

    def refuse_while_down(self, command, call):
        if call.arguments != ["--version"]:
            raise Refused(
                f"Connection refused\n{command}: cannot connect to server {SERVER} (errno=111)", 255
            )

    def qsub(self, call):
        options, operands = call.parse("-h -V", f"-A -j -l -m -N -o -P -q -r -S -v -W {self.array_option}")
        last = {option: values[-1] for option, values in options.items() if values}
        resources = dict(
            item.partition("=")[::2] for text in options.get("-l", ()) for item in text.split(",")
        )
        for name, value in resources.items():
            if name not in self.resources:
                raise Refused(f"qsub: Unknown resource: {name}", 188)
            if not re.fullmatch(self.resources[name], value):
                raise Refused(f"qsub: Illegal attribute or resource value Resource_List.{name}", 188)
        queue = last.get("-q", self.queues[0])
        if queue not in self.queues:
            raise Refused("qsub: Unknown queue", 170)
        if self.is_closed(queue):
            raise Refused(self.closed_message.format(queue=queue), 175)
        indices = self.indices(last[self.array_option]) if self.array_option in last else [None]
        if not self.has_room(len(indices)):
            raise Refused(self.limit_message.format(queue=queue), 174)
        try:
            script = Path(call.cwd, operands[0]).read_text() if operands else call.stdin
        except OSError as error:
            raise Refused(f"qsub: script file:: {error.strerror}", 1) from None
        parts = reversed(resources.get("walltime", "0").split(":"))
        name = last.get("-N", os.path.basename(operands[0]) if operands else "STDIN")
        job = Job(
            name=name,
            queue=queue,
            script=script,
            cores=self.cores(resources),
            seconds=sum(int(part) * 60**place for place, part in enumerate(parts)) * self.minute / 60,
            output=os.path.join(call.cwd, last.get("-o", f"{name}.o{self.last_number + 1}")),
            held="-h" in options,
            rerunnable=last.get("-r") != "n",
            call=call,
        )
        self.add(job, indices)
        call.print(self.job_id(job))

    def indices(self, text):
        found = re.fullmatch(r"(\d+)-(\d+)", text)
        if not found or int(found[2]) - int(found[1]) + 1 < self.smallest_array:
            raise Refused(f"qsub: illegal {self.array_option} value", 2)
        if int(found[2]) > self.max_array:
            raise Refused(self.array_message, 204)
        return range(int(found[1]), int(found[2]) + 1)

    def job_id(self, job):
        return f"{job.number}{'' if job.tasks[0].index is None else '[]'}.{SERVER}"

    def task_id(self, task):
        return self.job_id(task.job).replace("[]", f"[{task.index}]")

    def named(self, command, call, ids):
        """The tasks that each id names. An unknown id fails the command, but not the other ids."""
        for id in ids:
            found = re.fullmatch(r"(\d+)(?:\[(\d*)\])?(?:\.[\w.]+)?", id)
            if not found:
                call.fail(f"{command}: illegally formed job identifier: {id}", 1)
            elif not (tasks := self.find(*found.groups())):
                call.fail(f"{command}: {self.unknown_message} {id}", 153)
            elif not self.is_listed(tasks[0].job):
                call.fail(
                    f"{command}: {id} Job has finished, use -x or -H to obtain historical job information", 35
                )
            else:
                yield tasks

    def qdel(self, call):
        for tasks in self.named("qdel", call, call.arguments):
            for task in tasks:
                self.end(task, "cancel")

    def qrerun(self, call):
        for tasks in self.named("qrerun", call, call.arguments):
            for task in tasks:
                if not task.job.rerunnable:
                    raise Refused(f"qrerun: job is not rerunnable {self.task_id(task)}", 1)
                self.end(task, "requeue")

    def qselect(self, call):
        options, _ = call.parse("", "-u")
        if options.get("-u", [self.user]) == [self.user]:
            call.print(
                *(id for job in self.jobs.values() if self.is_listed(job) for id in self.selected(job))
            )

    def qstat(self, call):
        options, ids = call.parse("--version -B -f -Q -t", "-u")
        if "--version" in options:
            self.version(call)
        elif "-B" in options:
            call.print(
                *_record(f"Server: {SERVER}", {"server_state": "Active", "default_queue": self.queues[0]})
            )
        elif "-Q" in options:
            for queue in self.queues:
                call.print(*_record(f"Queue: {queue}", {"queue_type": "Execution", "enabled": True}))
        else:
            everything = [job.tasks for job in self.jobs.values() if self.is_listed(job)]
            groups = self.named("qstat", call, ids) if ids else everything
            rows = [row for tasks in groups for row in self.rows(tasks, "-t" in options)]
            if "-f" in options and ("-u" not in options or self.long_format_by_user):
                call.print(*(line for id, job in rows for line in _record(f"Job Id: {id}", job)))
            elif rows:
                call.print(f"{'Job id':17} {'Name':16} S", f"{'-' * 17} {'-' * 16} -")
                call.print(*(f"{id[:16]}* {job['Job_Name'][:16]:16} {job['job_state']}" for id, job in rows))

    def attributes(self, job, state):
        variables = ",".join(f"{name}={value}" for name, value in self.submit_variables(job).items())
        return {
            "Job_Name": job.name,
            "Job_Owner": f"{self.user}@{SERVER}",
            "job_state": "H" if job.held and state == "Q" else state,
            "queue": job.queue,
            "Output_Path": f"{SERVER}:{job.output}",
            "Rerunable": job.rerunnable,
            "Variable_List": variables,
        }

    def state(self, task):
        return {"pending": "Q", "running": "E" if task.cause else "R", "ended": self.ended_state}[task.state]

    def exit_status(self, task):
        if task.state != "ended" or not task.process:
            return None
        code = task.process.returncode
        return self.walltime_status if task.cause == "time" else code if code >= 0 else 256 - code

    def submit_variables(self, job):
        given = job.call.environment
        names = {f"PBS_O_{name}": given[name] for name in ("HOME", "LOGNAME", "PATH") if name in given}
        return {**names, "PBS_O_WORKDIR": job.call.cwd}

    def launch(self, task):
        """A job starts in the home folder, without the environment of qsub."""
        given = task.job.call.environment
        environment = {
            **(given if "-V" in task.job.call.arguments else {}),
            **self.submit_variables(task.job),
            "HOME": given.get("HOME", "/tmp"),
            "USER": self.user,
            "PATH": "/bin:/usr/bin",
            "PBS_ENVIRONMENT": "PBS_BATCH",
            "PBS_JOBID": self.task_id(task),
            "PBS_JOBNAME": task.job.name,
            "PBS_QUEUE": task.job.queue,
            self.cores_variable: str(task.job.cores),
        }
        if task.index is not None:
            environment[self.index_variable] = str(task.index)
        return environment["HOME"], environment

    def signals(self, cause):
        return [(0, signal.SIGTERM), (3, signal.SIGKILL)]

    def deliver(self, task, output):
        if task.cause == "time":
            limit = round(task.job.seconds * 60 / self.minute)
            output += f"=>> PBS: job killed: walltime {limit + 1} exceeded limit {limit}\n"
        path = task.job.output if task.index is None else self.task_output(task)
        Path(path).write_text(output)


class Professional(Pbs):
    queues = ("workq", "long")
    array_option, smallest_array = "-J", 2
    index_variable, cores_variable = "PBS_ARRAY_INDEX", "NCPUS"
    ended_state, walltime_status = "X", -29
    long_format_by_user = False
    unknown_message = "Unknown Job Id"
    limit_message = "qsub: would exceed queue {queue}'s per-user limit"
    closed_message = "qsub: Queue is not enabled"
    array_message = "qsub: Array job exceeds server or queue size limit"

    @property
    def resources(self):
        chunk = rf"\d+(:(ncpus|ngpus|mpiprocs)=\d+|:mem={SIZE})*"
        return {"select": chunk, "place": "free|pack|scatter", "walltime": r"\d+(:\d+){0,2}"}

    def cores(self, resources):
        select = resources.get("select", "1")
        cpus = re.search(r"ncpus=(\d+)", select)
        return int(select.split(":")[0]) * int(cpus[1] if cpus else 1)

    def version(self, call):
        call.print("pbs_version = 23.06.06")

    def is_listed(self, job):
        """A finished job shows only in the history, but a finished task stays as long as its array."""
        return any(task.state != "ended" for task in job.tasks)

    def selected(self, job):
        return [self.job_id(job)]

    def rows(self, tasks, expand):
        job, array = tasks[0].job, tasks[0].index is not None
        comment = None
        if job.cores > self.cpus:
            amounts = f"R: {job.cores} A: {self.cpus} T: {self.cpus}"
            comment = f"Can Never Run: Insufficient amount of server resource: ncpus ({amounts})"
        if array and len(tasks) > 1:
            state = "B" if any(task.process for task in tasks) else "Q"
            yield self.job_id(job), {**self.attributes(job, state), "comment": comment, "array": True}
            tasks = tasks if expand else []
        for task in tasks:
            own = {"comment": None if array else comment, "Exit_status": self.exit_status(task)}
            yield (
                self.task_id(task),
                {**self.attributes(job, self.state(task)), **own, "array_index": task.index},
            )

    def task_output(self, task):
        return task.job.output.replace("^array_index^", str(task.index))

    def pbsnodes(self, call):
        busy = self.busy_cores()
        node = {
            "state": "free" if busy < self.cpus else "job-busy",
            "resources_available.mem": "16384000kb",
            "resources_available.ncpus": self.cpus,
            "resources_available.ngpus": 2,
            "resources_assigned.ncpus": busy,
        }
        call.print(self.host, *(f"     {name} = {value}" for name, value in node.items()), "")


class Torque(Pbs):
    queues = ("batch", "long")
    array_option, smallest_array = "-t", 1
    index_variable, cores_variable = "PBS_ARRAYID", "PBS_NP"
    ended_state, walltime_status = "C", -11
    long_format_by_user = True
    unknown_message = "Unknown Job Id Error"
    limit_message = "qsub: submit error (Maximum number of jobs already in queue for user MSG=queue {queue})"
    closed_message = "qsub: submit error (Queue is not enabled MSG=queue is disabled: queue {queue})"
    array_message = "qsub: submit error (Queue does not allow job arrays MSG=job arrays are not allowed)"

    @property
    def resources(self):
        return {"nodes": r"\d+(:(ppn|gpus)=\d+)*", "mem": SIZE, "walltime": r"\d+(:\d+){0,2}"}

    def cores(self, resources):
        nodes = resources.get("nodes", "1")
        each = re.search(r"ppn=(\d+)", nodes)
        cores = int(nodes.split(":")[0]) * int(each[1] if each else 1)
        if cores > self.cpus:
            raise Refused(
                "qsub: submit error (Job exceeds queue resource limits MSG=cannot locate feasible nodes)", 188
            )
        return cores

    def version(self, call):
        call.fail("Version: 6.1.3", 0)

    def is_listed(self, job):
        return True

    def selected(self, job):
        return map(self.task_id, job.tasks)

    def rows(self, tasks, expand):
        job = tasks[0].job
        if len(tasks) > 1 and not expand:
            yield self.job_id(job), self.attributes(job, self.state(tasks[-1]))
            return
        for task in tasks:
            name = job.name if task.index is None else f"{job.name}-{task.index}"
            own = {"Job_Name": name, "exit_status": self.exit_status(task), "job_array_id": task.index}
            yield self.task_id(task), {**self.attributes(job, self.state(task)), **own}

    def task_output(self, task):
        return f"{task.job.output}-{task.index}"

    def pbsnodes(self, call):
        jobs, core = [], 0
        for task in self.tasks("running"):
            last = f"-{core + task.job.cores - 1}" if task.job.cores > 1 else ""
            jobs.append(f"{core}{last}/{self.task_id(task)}")
            core += task.job.cores
        node = {
            "state": "free" if core < self.cpus else "job-exclusive",
            "np": self.cpus,
            "jobs": ",".join(jobs),
            "status": f"opsys=linux,totmem=20480000kb,physmem=16384000kb,ncpus={self.cpus}",
            "gpus": 2,
        }
        call.print(self.host, *(f"     {name} = {value}" for name, value in node.items() if value), "")
