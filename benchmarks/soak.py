"""10,000 children through one host, a thousand at a time."""

from benchmarks.common import build_row, open_scratch_project, time_call

CODE = "open('out.txt', 'w').write(str(k)); print(k); k"


def run_benchmark():
    readings = []
    with open_scratch_project() as project:
        session = project.connect()
        session.delegate([{"code": "1"}] * 8)
        host = project.find_host()
        for start in range(0, 10_000, 1000):
            expected = list(range(start, start + 1000))
            requests = [{"code": CODE, "parameters": {"k": k}} for k in expected]
            seconds, results = time_call(lambda requests=requests: session.delegate(requests))
            assert [result.structured_output for result in results] == expected
            processes = [host, *host.children(recursive=True)]
            memory = sum(process.memory_full_info().pss for process in processes) / 2**20
            readings.append(
                (seconds, memory, sum(process.num_fds() for process in processes), len(processes))
            )
    metrics = [("time", "s"), ("memory (PSS)", "MiB"), ("open descriptors", ""), ("processes", "")]
    return [
        build_row(f"{name}, tenth thousand", last, "first thousand", first, unit)
        for (name, unit), first, last in zip(metrics, readings[0], readings[-1], strict=True)
    ]
