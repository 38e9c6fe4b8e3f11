import torch
import transformers
import witness


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = witness.new_model()

    def forward(self, inputs):
        loss = self.layers(inputs).square().mean()
        witness.note_loss(loss)
        return {"loss": loss}


class Watch(transformers.TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        witness.end_step()


arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=witness.STEPS,
    gradient_accumulation_steps=2,
    per_device_train_batch_size=2,
    logging_steps=2,
    save_strategy="no",
    disable_tqdm=True,
)
rows = [{"inputs": row} for row in torch.randn(64, 16)]
transformers.Trainer(Model(), arguments, train_dataset=rows, callbacks=[Watch()]).train()
witness.write()
torch.distributed.destroy_process_group()
