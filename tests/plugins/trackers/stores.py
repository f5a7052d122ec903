"""Reading back what the trackers' own clients have written to local stores."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from hookloop_mlflow import MLflow
from hookloop_wandb import Wandb


@dataclass
class Tracked:
    name: str = ""
    outcome: str = ""
    checkpoint: str = ""
    settings: dict = field(default_factory=dict)
    """The latest, as text."""
    curves: dict = field(default_factory=dict)
    uploads: list = field(default_factory=list)


class WandbStore:
    name, plugin, sender = "wandb", Wandb, "wandb.Run.log"

    def __init__(self, folder):
        self.folder = folder

    def runs(self):
        runs, last_row = {}, {}
        for path in sorted(self.folder.rglob("run-*.wandb"), key=lambda path: path.stat().st_mtime_ns):
            run = runs.setdefault(path.name, Tracked())
            for record in _records(path):
                run.name = record.run.display_name or run.name
                run.settings |= {key: str(value) for key, value in _values(record.config.update).items()}
                summary = _values(record.summary.update)
                vars(run).update({key: summary[key] for key in ("outcome", "checkpoint") if key in summary})
                run.uploads += [entry.path for entry in record.artifact.manifest.contents]
                if row := _values(record.history.item):
                    assert row["_step"] > last_row.get(path.name, -1), "W&B's server would drop this row"
                    last_row[path.name], step = row["_step"], row.pop("global_train_step")
                    for key in [key for key in row if not key.startswith("_")]:
                        run.curves.setdefault(key, []).append((step, row[key]))
        return list(runs.values())


def _values(items):
    return {each.key or ".".join(each.nested_key): json.loads(each.value_json) for each in items}


def _records(path):
    """W&B's file is a LevelDB log after seven bytes: blocks of 32 KiB, and a header before each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (room := -place % 32768) in range(1, 7):
            place += room
            continue
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        pieces += data[place + 7 : (place := place + 7 + size)]
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


class MLflowStore:
    name, plugin, sender = "mlflow", MLflow, "mlflow.MlflowClient.log_batch"

    def __init__(self, folder):
        self.folder = folder

    def runs(self):
        from mlflow import MlflowClient

        client, runs = MlflowClient(f"sqlite:///{self.folder}/mlflow.db"), []
        experiments = [each.experiment_id for each in client.search_experiments()]
        for run in client.search_runs(experiments):
            identity, tags = run.info.run_id, run.data.tags
            changed = {key[8:]: value for key, value in tags.items() if key.startswith("changed.")}
            curves = {
                key: sorted((each.step, each.value) for each in client.get_metric_history(identity, key))
                for key in run.data.metrics
            }
            outcome = {"FINISHED": "done", "KILLED": "stopped", "FAILED": "failed"}.get(run.info.status)
            uploads = [Path(each.path).name for each in client.list_artifacts(identity, "checkpoints")]
            settings = run.data.params | changed
            runs.append(
                Tracked(run.info.run_name, outcome, tags.get("checkpoint"), settings, curves, uploads)
            )
        return runs
