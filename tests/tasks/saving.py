"""A script whose model holds its own loss. Its arguments are its folder, its habits and its losses."""

import os
import signal
import sys
import time
from pathlib import Path

folder, habits, losses = Path(sys.argv[1]), sys.argv[2].split("+"), sys.argv[3].split(",")


def save(epoch, loss):
    file = folder / (f"epoch-{epoch}.pt" if "numbered" in habits else "net")
    written = file.with_name("new.tmp") if "renamed" in habits else file
    with written.open("w") as stream:
        if "slowly" in habits:
            time.sleep(0.7)
        stream.write(loss + " " * (2_000_000 if "large" in habits else 0))
    written.replace(file)
    if "slowly" in habits:
        (folder / "head.pt").write_text(loss)


if "graceful" in habits:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
if "download" in habits:
    Path("data").mkdir()
    Path("data/train.bin").write_bytes(bytes(11_000_000))
if "untrained" in habits:
    save(0, "9")
(folder / "args.json").write_text("{}")
for epoch, loss in enumerate(losses, start=1):
    time.sleep(0.2 if "timed" in habits else 0)
    improved = all(float(loss) < float(earlier) for earlier in losses[: epoch - 1])
    is_due = "every" in habits or ("improved" in habits and improved) or ("third" in habits and epoch % 3 == 0)
    if is_due and "before" in habits:
        save(epoch, loss)
    if "logged" in habits:
        with (folder / "metrics.csv").open("a") as table:
            table.write(("epoch,val_loss\n" if epoch == 1 else "") + f"{epoch},{loss}\n")
    print("an epoch is done" if "logged" in habits else f"val_loss={loss}")
    with (folder / "notes").open("a") as notes:
        notes.write(f"{loss}\n")
    if is_due and "before" not in habits:
        save(epoch, loss)
    if "graceful" in habits and epoch == 2 and not (mark := Path(os.environ["MARK"])).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGTERM)
if "end" in habits:
    save(len(losses), losses[-1])
if "crash" in habits:
    raise RuntimeError("the save failed")
