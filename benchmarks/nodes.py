"""Two nodes of two workers, both on this machine.

  accuracy  two epochs of Fashion-MNIST, against one node of four workers
  delay     samples a second between two network namespaces, without and with a delay in each direction

The delay suite needs Linux, root, and Debian's iproute2, vde-switch and vde-wirefilter. The link runs through the same
programs with and without delay. DDP waits for it in every step, so it trains on only the start of an epoch.
"""

import argparse
import socket
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import workloads
from benchmarks.contenders import Contender
from benchmarks.measure import final_quality, measure
from benchmarks.network import Host, linked_hosts, require_namespaces
from benchmarks.processes import Workers
from benchmarks.report import Parser, Report, accuracy_against, ratio, rotated, spread, table
from lightning_hogwild.compare.plan import WARM_UP_BATCHES
from lightning_hogwild.compare.workers import Link

WORKERS = 4
_ECHO_PORT = 7007
_ECHOES = 9


def _accuracy(report: Report, args: argparse.Namespace) -> None:
    settings, rows = workloads.small_mlp_workloads(args.fashion_mnist), []
    for name in args.settings:
        workload = replace(settings[name].cut(args.samples), epochs=args.epochs)
        for kind in args.contenders:
            labels = {"suite": "accuracy", "workload": name, "contender": kind}
            rules = args.rules if kind == "hogwild" else ["auto"]
            for seed in range(args.seeds):
                for nodes, rule in [(1, "auto"), *((2, rule) for rule in rules)]:
                    contender = Contender(kind, WORKERS, {"merge": rule}, hosts=(Host(),) * nodes)
                    accuracy = final_quality(workload, contender, seed)
                    report.add(labels | {"nodes": nodes, "rule": rule, "seed": seed}, accuracy=accuracy)
            one = report.values("accuracy", **labels, nodes=1)
            for rule in rules:
                two = report.values("accuracy", **labels, nodes=2, rule=rule)
                shown = f"{kind}, {rule}" if kind == "hogwild" else kind
                rows.append([name, shown, accuracy_against(one), accuracy_against(two, one)])
    header = [f"mean of {args.seeds}", "", "one node", "two nodes, and points from one"]
    table(f"Fashion-MNIST accuracy in % after {args.epochs} epochs, at one device's rate", header, rows)


def _echo(hosts: tuple[Host, ...], link: Link) -> float | None:
    """The first host answers, and the second returns the median round trip in ms."""
    address = (hosts[0].address, _ECHO_PORT)
    if link.rank == 0:
        with socket.create_server(address) as server:
            link.report()
            with server.accept()[0] as peer:
                while byte := peer.recv(1):
                    peer.send(byte)
        return None
    link.report()
    times = []
    with socket.create_connection(address, timeout=10) as peer:
        for _ in range(_ECHOES):
            start = time.monotonic()
            peer.send(b".")
            peer.recv(1)
            times.append(1000 * (time.monotonic() - start))
    return median(times)


def _round_trip_ms(hosts: tuple[Host, ...]) -> float:
    with Workers(partial(_echo, hosts), 2, hosts) as workers:
        workers.collect()
        workers.answer()
        return workers.results()[1]


def _delay(report: Report, args: argparse.Namespace) -> None:
    if args.workload == "convnet":
        whole = workloads.convnet_workload(args.fashion_mnist)
    else:
        whole = workloads.small_mlp_workloads(args.fashion_mnist)["sgd-0.03"]
    trained = {
        "hogwild": replace(whole.cut(args.samples), epochs=args.epochs, test=None),
        "ddp": replace(whole.cut((WARM_UP_BATCHES + args.ddp_steps) * WORKERS * whole.batch_size), test=None),
    }
    delays = (0, args.delay_ms)
    for repeat in range(args.repeats):
        for delay in delays:
            with linked_hosts(delay) as hosts:
                round_trip = _round_trip_ms(hosts)
                for kind in rotated(args.contenders, repeat):
                    result = measure(
                        trained[kind], Contender(kind, WORKERS, hosts=hosts), repeat, [WARM_UP_BATCHES * WORKERS]
                    )
                    labels = {"suite": "delay", "contender": kind, "delay_ms": delay, "repeat": repeat}
                    report.add(labels, speed=result.speed, seconds=result.seconds, round_trip_ms=round_trip)
    trips = {delay: report.median("round_trip_ms", delay_ms=delay) for delay in delays}
    rows = []
    for kind in args.contenders:
        plain, delayed = (report.values("speed", contender=kind, delay_ms=delay) for delay in delays)
        rows.append([kind, spread(plain, ",.0f"), spread(delayed, ",.0f"), ratio(median(delayed), median(plain))])
    header = ["", *(f"{delay} ms (idle round trip {trip:.1f} ms)" for delay, trip in trips.items()), "ratio"]
    table(f"{args.workload} on two nodes, samples a second: median (range) of {args.repeats}", header, rows)


SUITES = {"accuracy": _accuracy, "delay": _delay}


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser("nodes", __doc__)
    parser.add_subset("--suites", SUITES)
    parser.add_subset("--contenders", ("hogwild", "ddp"))
    parser.add_subset("--settings", workloads.SMALL_MLP_SETTINGS)
    parser.add_subset("--rules", ("auto", "mean", "sum"))
    parser.add_argument("--workload", choices=("convnet", "mlp"), default="convnet", help="for the delay suite")
    parser.add_count("--delay-ms", 20, "in each direction")
    parser.add_count("--ddp-steps", 40, "that are timed in the delay suite")
    parser.add_count("--epochs", 2, "of Fashion-MNIST")
    parser.add_count("--repeats", 3, "of each timed run")
    parser.add_count("--seeds", 3, "for accuracy")
    parser.add_count("--samples", None, "shortens the epoch")
    parser.add_fashion_mnist()
    args = parser.parse(argv, ddp_steps=3, repeats=1, seeds=1, samples=2048, settings=["sgd-0.03"])
    if "delay" in args.suites:
        require_namespaces()
    report = Report(args)
    for suite in args.suites:
        SUITES[suite](report, args)


if __name__ == "__main__":
    main()
