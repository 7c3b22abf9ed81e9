"""Functions that start processes in every common way, and do not wait for them."""

import multiprocessing
import os
import subprocess
import sys
import time

import joblib
import psutil
from notes import PROJECT, is_first_time, note

import tuner

FAMILY = PROJECT / ".family"
pools = vars(sys).setdefault("pools", [])  # as a library would, since this module is imported anew after a change


def start_family():
    pids = [subprocess.Popen(["sleep", "300"], start_new_session=True).pid]
    pids.append(int(subprocess.check_output("sleep 300 >/dev/null & echo $!", shell=True)))
    for method in ("fork", "forkserver"):
        process = multiprocessing.get_context(method).Process(target=time.sleep, args=(300,))
        process.start()
        pids.append(process.pid)
    reading, writing = os.pipe()
    if not (child := os.fork()):  # a daemon, which never runs another program
        os.setsid()
        if not os.fork():
            os.write(writing, str(os.getpid()).encode())
            time.sleep(300)
        os._exit(0)
    os.waitpid(child, 0)
    return [*pids, int(os.read(reading, 20))]


def count_survivors():
    pids = [int(pid) for pid in FAMILY.read_text().split()] if FAMILY.exists() else []
    return sum(psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE for pid in pids)


def leave(config):
    if config["ending"] == "kill" and not is_first_time("kill"):
        deadline = time.monotonic() + 60
        while count_survivors() and time.monotonic() < deadline:
            time.sleep(0.05)
    note("survivors", count=count_survivors())
    if config["ending"] == "kill" and FAMILY.exists():
        return 1
    FAMILY.write_text(" ".join(map(str, start_family())))
    if config["ending"] == "kill":
        os.kill(os.getpid(), 9)
    handle = subprocess.Popen(["sleep", "300"])  # which only the traceback holds afterwards
    with FAMILY.open("a") as file:
        file.write(f" {handle.pid}")
    if config["ending"] == "raise":
        raise ValueError("on purpose")
    tuner.report({"score": 1})
    return 1


def use_pools(config):
    if not pools:
        pools.append(multiprocessing.get_context("fork").Pool(1))
    pids = joblib.Parallel(2, backend="loky")(joblib.delayed(os.getpid)() for _ in range(2))
    note("pools", own=pools[0].apply(os.getpid), are_alive=all(map(psutil.pid_exists, pids)))
    return 1
