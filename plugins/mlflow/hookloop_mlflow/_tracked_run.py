"""One run in MLflow's store. It goes through a client of its own, so a program's active run is left alone."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

Point = tuple[int, float, dict[str, float]]
"""A step, a time in seconds, and the metrics."""

_STATUS = {"done": "FINISHED", "stopped": "KILLED"}
_LONGEST_KEY, _LONGEST_VALUE = 240, 6000


class TrackedRun:
    """The run with the id `known` if the store has it, and otherwise a new one."""

    def __init__(
        self,
        uri: str | None,
        experiment: str,
        name: str | None,
        known: str | None,
        settings: Mapping[str, Any],
    ) -> None:
        self._client = client = MlflowClient(uri)
        run = self._find(known) or client.create_run(self._experiment_id(experiment), run_name=name)
        self.id: str = run.info.run_id
        client.update_run(self.id, status="RUNNING")
        # A parameter cannot be changed, so a setting that a resume has changed becomes a tag.
        params, tags = [], []
        for key, value in {_key(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}.items():
            if key not in run.data.params:
                params.append(Param(key, value))
            elif value != run.data.params[key] or f"changed.{key}" in run.data.tags:
                tags.append(RunTag(f"changed.{key}", value))
        client.log_batch(self.id, params=params, tags=tags, synchronous=True)

    def send(self, points: list[Point]) -> None:
        metrics = [
            Metric(_key(key), value, int(seconds * 1000), step)
            for step, seconds, values in points
            for key, value in values.items()
        ]
        self._client.log_batch(self.id, metrics=metrics, synchronous=True)

    def note_checkpoint(self, path: Path, *, upload: bool) -> None:
        self._client.set_tag(self.id, "checkpoint", str(path), synchronous=True)
        if upload:
            self._client.log_artifact(self.id, str(path), "checkpoints")

    def finish(self, outcome: str | None) -> None:
        self._client.set_terminated(self.id, _STATUS.get(str(outcome), "FAILED"))

    def _find(self, known: str | None) -> Run | None:
        try:
            run = self._client.get_run(known) if known else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment_id(self, name: str) -> str:
        if self._client.get_experiment_by_name(name) is None:
            try:
                return self._client.create_experiment(name)
            except MlflowException as error:  # another run of a sweep may just have made it
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = self._client.get_experiment_by_name(name)
        assert experiment
        return str(experiment.experiment_id)


def _key(name: str) -> str:
    """`name` as a key that MLflow accepts. Keys are paths to it, and one bad key fails a whole request."""
    parts = re.sub(r"[^\w ./-]", "_", name)[:_LONGEST_KEY].split("/")
    return "/".join(re.sub(r"^\.{1,2}$|^\.\.", "_", part) or "_" for part in parts)
