#!/bin/bash
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@180
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

export STANDBYS=${STANDBYS:-1} MOST_REQUEUES=${MOST_REQUEUES:-100}
export STATUS_FILE=$PWD/slurm-$SLURM_JOB_ID.status
: >"$STATUS_FILE"

# 75 asks for a resume. Above 128, Slurm or a signal has ended the launchers.
requeue_after() {
    (($1 == 75 || $1 > 128)) && ((${SLURM_RESTART_COUNT:-0} < MOST_REQUEUES)) &&
        scontrol requeue "$SLURM_JOB_ID"
}

# If this script's own node fails, the run goes on, and the other nodes must end the job.
end_job_if_orphaned() {
    trap '' USR1
    until status=$(cat "$STATUS_FILE") && [[ $status ]]; do sleep 5; done
    sleep 30
    requeue_after "$status" || scancel --state=RUNNING "$SLURM_JOB_ID"
}
export -f requeue_after end_job_if_orphaned

srun --no-kill --kill-on-bad-exit=0 --wait=0 --output=slurm-%j-%N.out --open-mode=append \
    endospore run --nnodes $((SLURM_JOB_NUM_NODES - STANDBYS)) --status-file "$STATUS_FILE" "$@" &
launchers=$!
sleep 2
srun --no-kill --wait=0 --overlap bash -c end_job_if_orphaned &>/dev/null &

# srun waits minutes for a dead node, and reports its worst task. The run's own status comes first.
while kill -0 $launchers 2>/dev/null && [[ -z $(cat "$STATUS_FILE") ]]; do sleep 1; done
timeout 10 tail --pid=$launchers -f /dev/null
status=$(cat "$STATUS_FILE")
[[ $status ]] || { wait $launchers && status=75 || status=$?; } # No launcher saw the run end.
requeue_after "$status"
exit "$status"
