"""A real Slurm on test hosts."""

import os
import re
import sys
from pathlib import Path

from tests.support.processes import eventually, running
from tests.support.programs import ROOT, program

CONFIG = """
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/%n.log
GresTypes=gpu
NodeName={nodes} CPUs=1 Sockets=1 CoresPerSocket=1 ThreadsPerCore=1 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    """Each node has one GPU, which is a name for /dev/null."""

    def __init__(self, directory, controller, nodes):
        directory.mkdir()
        self.directory, self._controller = directory, controller
        names = ",".join(node.name for node in nodes)
        config = CONFIG.format(directory=directory, controller=controller.name, nodes=names)
        for plugins in ROOT.glob(".tools/debian/slurmctld/usr/lib/*/slurm-wlm"):
            config += f"PluginDir={plugins}\n"
        (directory / "slurm.conf").write_text(config)
        (directory / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (directory / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # which, unused, needs no systemd
        path = os.pathsep.join(
            [str(Path(sys.executable).parent), str(Path(program("srun")).parent), os.environ["PATH"]]
        )
        self._environment = {"PATH": path, "SLURM_CONF": str(directory / "slurm.conf")}
        controller.enter(running([program("slurmctld"), "-D"], env=self._environment))
        eventually(lambda: (directory / "state" / "clustername").exists())
        for node in nodes:
            node.enter(running([program("slurmd"), "-D", "-d", program("slurmstepd")], env=self._environment))
        eventually(lambda: self.run("scontrol", "show", "nodes").count("State=IDLE ") == len(nodes))

    def run(self, name, *words, **variables):
        return self._controller.run(name, *words, env=self._environment | variables, cwd=self.directory)

    def outcome(self, job):
        """The state and exit code of a job that has ended, else None."""
        fields = dict(re.findall(r"(\w+)=(\S+)", self.run("scontrol", "show", "job", job)))
        active = fields["JobState"] in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")
        return None if active else (fields["JobState"], fields["ExitCode"])
