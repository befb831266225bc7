"""A tiny GPT-2 under Hugging Face's Trainer, with the events of loop.py."""

import sys

import torch
import torch.distributed as dist
from loop import meet_event
from muster_transformers import NoticeCallback, last_checkpoint
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainerState, TrainingArguments


class Events(TrainerCallback):
    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        print(f"step {state.global_step} of {args.world_size} ranks", flush=True)
        meet_event(args.process_index, state.global_step)


def main(folder: str, steps: int) -> None:
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (20, 8))]
    args = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        save_total_limit=2,
        eval_strategy="steps",
        eval_steps=7,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows[:2], callbacks=[Events(), NoticeCallback()])
    trainer.train(resume_from_checkpoint=last_checkpoint(folder))
    print("weights", torch.nn.utils.parameters_to_vector(model.parameters()).tolist())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
