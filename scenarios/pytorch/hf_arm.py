"""The Hugging Face Trainer, on the CPU, as an arm of `parity`: single or DDP, in fp32.

    torchrun --nproc-per-node={ranks} --master-port={port} hf_arm.py {settings}

The optimizer is passed in because the Trainer's own does not decay norm weights.
"""

import os
import sys
import tempfile
from typing import Any

import torch
from parity_record import Recorder, Settings
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments


class RecordLogs(TrainerCallback):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def on_log(self, *_: object, **event: Any) -> None:  # noqa: ANN401
        if "grad_norm" in (logs := event["logs"]):
            self.recorder.after_update(logs["loss"], logs["grad_norm"])


def main() -> None:
    settings = Settings.load(sys.argv[1] if len(sys.argv) > 1 else None)
    settings.refuse("fsdp", "tp", "cp", "pp", "ep", "recompute")
    settings.refuse("zero", "document_end", "aux_loss_coef")
    if {settings.precision, settings.reduce_precision} != {"fp32"}:
        raise SystemExit("this trainer does not implement a precision other than fp32")
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    model = AutoModelForCausalLM.from_pretrained(str(settings.checkpoint), dtype=torch.float32)

    rows = [
        # The model shifts `labels`, and would lose the last target; it takes these as they are.
        {"input_ids": x, "labels": y, "shift_labels": y}
        for step in range(1, settings.steps + 1)
        for x, y in zip(*settings.batch(step), strict=True)
    ]
    optimizer = torch.optim.AdamW(
        model.parameters(), 1.0, settings.betas, settings.eps, settings.weight_decay
    )
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: settings.learning_rate(t + 1))
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            use_cpu=True,
            ddp_backend="gloo" if settings.ranks > 1 else None,
            max_steps=settings.steps,
            per_device_train_batch_size=settings.global_batch
            // (settings.ddp * settings.microbatches),
            gradient_accumulation_steps=settings.microbatches,
            max_grad_norm=settings.clip_norm,
            train_sampling_strategy="sequential",
            remove_unused_columns=False,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, optimizers=(optimizer, rates))
        recorder = Recorder(model, settings)
        trainer.add_callback(RecordLogs(recorder))
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: recorder.saw(ids[0]))
        clip = trainer.accelerator.clip_grad_norm_

        # No callback runs between backward and clipping.
        def record_then_clip(*args: object) -> object:
            recorder.before_clip()
            return clip(*args)

        trainer.accelerator.clip_grad_norm_ = record_then_clip
        trainer.train()


if __name__ == "__main__":
    main()
