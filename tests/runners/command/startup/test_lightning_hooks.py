import pytest

pytestmark = pytest.mark.slow

MODULE = """
        import torch
        from torch.utils.data import DataLoader

        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
                self.lr = 0.1

            def training_step(self, batch, index):
                self.log("train", 7.0, on_step=False, on_epoch=True)
                return self.layer(batch).sum()

            def validation_step(self, batch, index):
                self.log("loss", self.global_step / 4096 + self.global_rank, prog_bar=True)

            def test_step(self, batch, index):
                self.log("loss", 9.0)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), self.lr)

        data = DataLoader(torch.ones(4, 1))
"""


def test_each_validation_counts_once_and_other_stages_have_their_own_context(script):
    source = """
        trainer = lightning.Trainer(max_epochs=1, val_check_interval=2)
        lightning.pytorch.tuner.Tuner(trainer).lr_find(Module(), data, data, num_training=4, update_attr=False)
        callbacks = list(trainer.callbacks)
        trainer.fit(Module(), data, data)
        assert trainer.callbacks == callbacks
        trainer.test(Module(), data)

        trainer = lightning.Trainer(max_epochs=3, check_val_every_n_epoch=2)
        trainer.fit(Module(), data, data)
        trainer.fit_loop.max_epochs = 4
        trainer.fit(Module(), data, data)
        trainer.validate(Module(), data)
    """
    script.run("\n        import lightning, lightning.pytorch.tuner" + MODULE + source)
    assert {message.source for message in script.messages} == {"lightning.log", "tuner.saved_weights"}
    logged = [heard[1:] for heard in script.heard("source", "metrics", "context") if heard[0] == "lightning.log"]
    assert logged == [
        ({"loss": 2 / 4096, "epoch": 0}, ""),
        ({"loss": 4 / 4096, "train": 7, "epoch": 0}, ""),
        ({"loss": 9, "epoch": 1}, "test"),
        ({"train": 7, "epoch": 0}, "fit 2"),
        ({"loss": 8 / 4096, "train": 7, "epoch": 1}, "fit 2"),
        ({"train": 7, "epoch": 2}, "fit 2"),
        ({"loss": 16 / 4096, "train": 7, "epoch": 3}, "fit 2"),
        ({"loss": 16 / 4096, "epoch": 4}, "fit 2 validate"),
    ]


def test_only_the_first_rank_of_the_older_package_is_heard(script):
    source = """
        import pickle
        Module.on_fit_start = lambda self: pickle.loads(pickle.dumps(self.trainer.callbacks))  # as ddp_spawn would
        trainer = lightning.Trainer(max_epochs=2, devices=2, accelerator="cpu", strategy="ddp_fork")
        trainer.fit(Module(), data, data)
    """
    script.run("\n        import pytorch_lightning as lightning" + MODULE + source, GLOO_SOCKET_IFNAME="lo")
    assert [metrics["loss"] for (metrics,) in script.heard("metrics")] == [2 / 4096, 4 / 4096]
