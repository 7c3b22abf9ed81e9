import pytest
from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data
from tensorboard.util.tensor_util import make_ndarray

from tests.support import NOISY
from tuner.record.run import Run
from tuner.views.trackers.tensorboard_files import TensorBoardFiles


@pytest.mark.slow
def test_everything_is_there_once_after_a_resume(project, capsys):
    loop = {"checkpoint_every": "9 steps", "log_every": "2 steps", "histograms": True}
    project.write(NOISY, task="draws.py:Draws", search={"trials": 1}, loop=loop, tracking={"tensorboard": True})
    project.crash_inline(lambda event: event["event"] == "log" and event["at"]["steps"] == 16)
    TensorBoardFiles(Run(project.run), True).catch_up(is_last=False)
    project.inline()
    assert capsys.readouterr().err == ""

    (trial,) = project.status()["trials"]
    board = EventAccumulator(str(project.run / "tensorboard/trial-0000"), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(trial["scores"])
    assert [event.step for event in board.Scalars("train/loss")] == list(range(2, 25, 2))
    assert [(event.step, event.width) for event in board.Images("picture")] == [(6, 8), (12, 8), (18, 8), (24, 8)]
    assert [event.histogram_value.num for event in board.Histograms("weights/model.0.weight")] == [32] * 12
    curve = make_ndarray(board.Tensors("ap/curve")[0].tensor_proto)
    assert (curve.shape, curve[:4].sum(0).tolist(), curve[5, 0], curve[5, -1]) == ((6, 101), [13] * 101, 1, 0)
    assert b"&lt;script&gt;" in board.Tensors("words")[0].tensor_proto.string_val[0]
    session = parse_session_start_info_plugin_data(board.PluginTagToContent("hparams")[SESSION_START_INFO_TAG])
    assert session.hparams["lr"].number_value == trial["params"]["lr"]
