import pytest

from tests.support import free_port

pytestmark = pytest.mark.slow


def test_every_way_to_log_is_heard_without_the_scripts_server(script):
    source = f"""
        import mlflow
        from mlflow.entities import Metric

        server = "http://127.0.0.1:{free_port()}"
        mlflow.set_tracking_uri(server)
        mlflow.set_registry_uri(server)
        mlflow.set_experiment(experiment_id="17")
        assert mlflow.get_experiment_by_name("known to the server").experiment_id
        mlflow.set_experiment("new")
        client = mlflow.MlflowClient(server)
        with mlflow.start_run() as run:
            mlflow.log_metric("loss", 1)
            mlflow.log_metric("loss", 2, 0)
            mlflow.log_metrics(dict(loss=3, acc=4), step=5, synchronous=False).wait()
            client.log_metric(run.info.run_id, "loss", 5)
            batch = [Metric("loss", 6, 1, 7), Metric("loss", 7, 1, 8), Metric("acc", 8, 1, 7)]
            client.log_batch(run.info.run_id, batch)
            model = mlflow.pyfunc.log_model(name="model", python_model=lambda model_input: 1, pip_requirements=[])
            mlflow.register_model(model.model_uri, "model")
            with mlflow.start_run(nested=True):
                mlflow.log_metric("loss", 9)
        mlflow.log_metrics(dict(loss=10))
    """
    script.run(source, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert script.output.count("The MLflow server does not answer") == 1
    assert {message.source for message in script.messages} == {"mlflow.log_metric"}
    assert script.messages[0].metrics is None
    assert script.heard("metrics", "step", "context", "is_part") == [
        ({"loss": 1}, None, "", False),
        ({"loss": 2}, 0, "", False),
        ({"loss": 3, "acc": 4}, 5, "", False),
        ({"loss": 5}, None, "", False),
        ({"loss": 6, "acc": 8}, 7, "", False),
        ({"loss": 7}, 8, "", False),
        ({"loss": 9}, None, "nested run 1", True),
        ({"loss": 10}, None, "run 2", False),
    ]
    assert len(list(script.trial_dir.glob("mlruns/*/*/metrics/loss"))) == 3
    assert [file.name for file in script.folder.iterdir()] == ["train.py"]


def test_the_users_own_store_is_kept(script, tmp_path):
    store = tmp_path / "store"
    source = "import mlflow; mlflow.log_metric('loss', 1)"
    script.run(source, MLFLOW_TRACKING_URI=store.as_uri(), MLFLOW_ALLOW_FILE_STORE="true")
    assert script.heard("metrics") == [({"loss": 1},)]
    assert list(store.glob("*/*/metrics/loss"))
    assert not list(script.trial_dir.iterdir())
