"""A small GPT-2 with LoRA under Hugging Face's Trainer. As a script, it trains: lora.py FOLDER"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from lt_modprof import Alert
from lt_modprof.huggingface import ModuleProfilerCallback

BLOCKS = "base_model.model.transformer.h"


def lora_model():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=64, n_positions=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    adapters = LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(GPT2LMHeadModel(config), adapters)


def texts(count):
    return [{"input_ids": list(range(1, 6 + index % 7))} for index in range(count)]


def collate(items):
    ids = torch.nn.utils.rnn.pad_sequence(
        [torch.tensor(item["input_ids"]) for item in items], batch_first=True
    )
    return {"input_ids": ids, "labels": ids}


def lora_trainer(folder, *callbacks, batches=12, model=None, **arguments):
    defaults = {
        "use_cpu": not torch.cuda.is_available(),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return Trainer(
        model or lora_model(),
        TrainingArguments(str(folder), **defaults | arguments),
        collate,
        train_dataset=texts(2 * batches),
        eval_dataset=texts(24),
        callbacks=list(callbacks),
    )


class Late(TrainerCallback):
    def on_step_begin(self, args, *_, **__):
        time.sleep(0.02 + 0.03 * args.process_index)


def two_ranks(folder):
    def train(name, profiler, **arguments):
        group = torch.distributed.group
        options = {
            "gradient_accumulation_steps": 2,
            "ddp_find_unused_parameters": False,
            "ddp_backend": "gloo",
        }
        trainer = lora_trainer(
            folder / name, *filter(None, [profiler]), Late(), batches=32, **options | arguments
        )
        before = group.WORLD._get_sequence_number_for_group()
        trainer.train()
        if profiler:
            profiler.last_profile.save(folder / f"{name}{os.environ['RANK']}.json")
        seen[name] = {
            "steps": trainer.state.global_step,
            "collectives": group.WORLD._get_sequence_number_for_group() - before,
            "ours": [row for row in trainer.state.log_history if "modprof/step/wall_ms" in row],
        }

    seen = {}
    train("without", None, eval_strategy="epoch")
    train("with", ModuleProfilerCallback(ranks="all", stages=("train", "validate")), eval_strategy="epoch")
    rule = Alert(step="wall", above_ms=0, action="stop")
    train("stopped", ModuleProfilerCallback(alerts=[rule]), num_train_epochs=50)
    (folder / f"seen{os.environ['RANK']}").write_text(json.dumps(seen))
    torch.distributed.barrier()


if __name__ == "__main__":
    two_ranks(Path(sys.argv[1]))
