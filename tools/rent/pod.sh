#!/bin/sh
# The pod's side of a rental. Every action may be sent twice, since a connection can drop after it
# has arrived. This file lies in source/, beside which are venv/, out/, snapshot/ and jobs/.
set -eu
cd "$(dirname "$0")/../../.."
top=$PWD action=$1
shift

# await NAME SECONDS: print the job's exit status, or nothing if it is still at work by then.
await() {
    flock --wait "$2" "jobs/$1/lock" true || true
    cat "jobs/$1/exit" 2>/dev/null || true
}

case $action in
job) # NAME ACTION...: start an action once, apart from this connection.
    job=jobs/$1
    mkdir -p "$job"
    exec 9>"$job/lock" # which the job holds for as long as it lives
    if flock --nonblock 9 && [ ! -f "$job/exit" ]; then
        if [ -f "$job/pid" ]; then
            echo 137 >"$job/exit" # killed, with nothing left to say so
        else
            setsid sh source/tools/rent/pod.sh record "$@" >"$job/log" 2>&1 </dev/null &
        fi
    fi
    exec 9>&-
    await "$1" 10
    ;;
record)
    job=jobs/$1 status=0
    shift
    sh source/tools/rent/pod.sh "$@" &
    echo $! >"$job/pid"
    wait $! || status=$?
    echo "$status" >"$job/exit.partial"
    mv "$job/exit.partial" "$job/exit"
    ;;
stop) # NAME: on SIGTERM the study finishes the batch in hand.
    flock --nonblock "jobs/$1/lock" true || kill "$(cat "jobs/$1/pid")" || exit 0
    [ ! -d "jobs/$1" ] || await "$1" 90
    ;;
driver) # Whether CUDA starts, which is known before the minutes that the packages take.
    exec python3 -c 'import ctypes, sys; sys.exit(ctypes.CDLL("libcuda.so.1").cuInit(0) != 0)'
    ;;
setup) # PACKAGE==VERSION...
    (cd source && sha256sum --check --quiet SHA256SUMS)
    python3 -m venv venv
    exec venv/bin/python -m pip install --no-cache-dir "$@"
    ;;
python) # ARGUMENT...
    cd source
    exec "$top/venv/bin/python" "$@"
    ;;
snapshot) # Copy out/ as it stands, and print the copy's checksums.
    # state.json vouches for the other files, so it must not change while they are copied.
    [ -d jobs/study ] && [ -f out/state.json ] || exit 0
    for _ in 1 2 3 4 5; do
        cp out/state.json state.before
        # 24: a file went away meanwhile, as a checkpoint does.
        rsync -rc --delete --exclude '.*' --exclude /report out/ snapshot/ || [ $? = 24 ]
        if cmp -s state.before out/state.json; then
            cd snapshot
            exec find . -type f -exec sha256sum {} +
        fi
    done
    ;;
esac
