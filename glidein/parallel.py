"""The lines of a launch plan's script that give a parallel job its host files and its remote shell."""

from __future__ import annotations

from collections.abc import Iterator
from shlex import quote

FINISH = '[ ! -d "$gm_run/nodes" ] || sh "$gm_run/nodes/grid-rsh" --end'


def start(tag: str, cpus: int) -> Iterator[str]:
    """A shell beside the job finds the folder as a link, and leaves it as it is."""
    import pkgutil  # which `grid submit` has no need of

    text = (pkgutil.get_data("glidein", "rsh.sh") or b"").decode()
    yield f"gm_nodes=$gm_run/nodes gm_tag={quote(tag)} gm_cores={cpus:d}"
    yield '[ -d "$gm_nodes" ] || { mkdir "$gm_nodes" &&'
    yield f'printf %s {quote(text)} >"$gm_nodes/grid-rsh" && chmod u+x "$gm_nodes/grid-rsh"; }} || exit'
    yield _VARIABLES


# A job that needs none of this still runs where its nodes cannot be listed. Open MPI splits its agent's path
# at spaces and colons, and would prefer any agent to its own use of Grid Engine.
_VARIABLES = """\
[ -h "$gm_nodes" ] || sh "$gm_nodes/grid-rsh" --begin "$gm_tag" "$gm_cores" $$ 2>&8 ||
    echo "grid-rsh: cannot list the job's nodes" >&8
export GRID_RSH="$gm_nodes/grid-rsh" GRID_HOSTFILE="$gm_nodes/hosts" GRID_MACHINEFILE="$gm_nodes/slots"
export GRID_NODE="${SLURMD_NODENAME:-$(sed q "$GRID_HOSTFILE")}" GRID_RSH_MARK="$gm_tag."
export PVM_RSH="$GRID_RSH" PVM_VMID="$gm_tag"
case $GRID_RSH${PE_HOSTFILE:+:} in *[:\\ ]*) ;; *)
    export OMPI_MCA_plm_rsh_agent="${OMPI_MCA_plm_rsh_agent:-$GRID_RSH}"
    export PRTE_MCA_plm_ssh_agent="${PRTE_MCA_plm_ssh_agent:-$GRID_RSH}" ;;
esac"""
