"""facemill train --callbacks examples/mlflow_callback.py:MLflow

MLFLOW_TRACKING_URI says where the server or database is. A resumed run goes on in the same MLflow run.
"""

import mlflow

import facemill


class MLflow(facemill.Callback):
    run_id = None

    def start(self, run):
        if run.rank == 0:
            resumed = self.run_id is not None
            self.run_id = mlflow.start_run(self.run_id, run_name=run.folder.name).info.run_id
            if not resumed:
                mlflow.log_params({name: getattr(run.settings, name) for name in ("network", "loss", "optimizer")})
            self.after_step(run)  # the starting model's scores, if it was scored

    def after_step(self, run):
        if run.rank == 0 and run.metrics.row:
            mlflow.log_metrics(run.metrics.row, step=run.step)

    def finish(self, run):
        if run.rank == 0:
            mlflow.end_run("FAILED" if run.failure else "FINISHED" if run.finished else "KILLED")

    def state(self):
        return self.run_id

    def restore(self, state):
        self.run_id = state
