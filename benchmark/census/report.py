"""The census's printed tables."""

from collections.abc import Sequence

from benchmark.common.output import Json, print_table


def print_shape(shape: str, records: Sequence[Json]) -> None:
    for record in records:
        if "trace" in record:
            print_table(f"{shape}, {record['step']}: every launch", record["trace"])
    kinds = "; ".join(records[0]["layers"])
    print_table(f"{shape}: launches, bytes and the host's time. Its layers are {kinds}", list(map(_step, records)))
    if kernels := _kernels(records):
        print_table(f"{shape}: Triton kernels, each in the step where its grid is smallest", kernels)
    for record in records:
        if growing := record.get("grows_with_buffer"):
            print_table(f"{shape}, {record['step']}: the launches of a layer that grow with DeepEP's buffer", growing)


def _step(record: Json) -> Json:
    def of_layers(column: str) -> str:
        return "; ".join(str(layer[column]) for layer in record["layers"].values())

    return {
        "step": record["step"],
        "launches": record["launches"],
        "a_layer": of_layers("launches"),
        "by_host": record["by_host"],
        "by_host_a_layer": of_layers("by_host"),
        "moved_gb": record["moved_bytes"] / 1e9,
        "floor_gb": record["floor_bytes"] / 1e9,
        "over_floor": record["moved_bytes"] / record["floor_bytes"],
        **{name: record[name] for name in ("attended_keys", "packed_reads") if record[name] is not None},
        "host_ms": record["host_s"] * 1e3,
    }


def _kernels(records: Sequence[Json]) -> list[Json]:
    """A row for each kernel, and for each variant of it that needs other resources."""
    rows: dict[tuple[object, ...], Json] = {}
    launched = [(kernel, record["step"]) for record in records for kernel in record["kernels"]]
    for kernel, step in sorted(launched, key=lambda pair: (pair[0]["kernel"], pair[0]["sms"])):
        needs = {name: value for name, value in kernel.items() if name not in ("launches", "grid", "sms")}
        place = {"step": step, "grid": "x".join(map(str, kernel["grid"])), "sms": kernel["sms"]}
        rows.setdefault(tuple(needs.values()), needs | place)
    return list(rows.values())
