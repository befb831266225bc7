"""Makes Hugging Face's Trainer save and exit when muster gives notice.

    from muster_transformers import NoticeCallback, last_checkpoint

    trainer.add_callback(NoticeCallback())
    trainer.train(resume_from_checkpoint=last_checkpoint(trainer.args.output_dir))

The Trainer writes a checkpoint as many files, so one that was cut short looks like any other. The callback
therefore records the last that every rank finished.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from muster_checkpoint import Notice, write_atomically
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

__all__ = ["NoticeCallback", "last_checkpoint"]

RECORD = "last-complete-step"


def last_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest complete checkpoint. In a folder that the callback has never seen, the newest of all."""
    folder = Path(output_dir)
    if (folder / RECORD).exists():
        step = int((folder / RECORD).read_text())
        recorded = folder / f"{PREFIX_CHECKPOINT_DIR}-{step}"
        if step == 0 or recorded.is_dir():
            return str(recorded) if step else None
        # The Trainer has deleted it to keep a better one, which it does only once the next is written.
    return get_last_checkpoint(str(folder)) if folder.is_dir() else None


class NoticeCallback(TrainerCallback):  # type: ignore[misc]
    """After the step at which any rank has notice, has the Trainer save, and exits with 75."""

    def __init__(self, *, catch_sigterm: bool = True) -> None:
        self._catch_sigterm = catch_sigterm
        self._is_stopping = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if args.save_total_limit == 1:
            raise ValueError("save_total_limit must be 2 or more: 1 deletes a checkpoint before the next is complete")
        if args.save_only_model:
            raise ValueError("save_only_model leaves out the optimizer, so the run could not resume")
        self._notice = Notice(catch_sigterm=self._catch_sigterm)
        self._notice.ranks.require_same_step(state.global_step, args.output_dir)
        self._record(args, state)
        if state.global_step < state.max_steps and self._notice.is_given():
            self._notice.exit()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # An evaluation that is due stays: it draws from the random generator, so skipping it changes the run.
        if state.global_step < state.max_steps and self._notice.is_given():
            self._is_stopping = control.should_save = True

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._record(args, state)
        if self._is_stopping:
            self._notice.ranks.log(f"saved step {state.global_step}, stopping")
            self._notice.exit()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._notice.close()

    def _record(self, args: TrainingArguments, state: TrainerState) -> None:
        self._notice.ranks.barrier()
        if args.should_save:
            record = Path(args.output_dir) / RECORD
            record.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(record, lambda file: file.write(f"{state.global_step}\n".encode()))
