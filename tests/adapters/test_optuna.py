import pickle
import time

import optuna
import pytest

import torchferry
from torchferry import rank

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("fork_and_template")]


@pytest.mark.parametrize("is_stored", [False, True], ids=["memory", "sqlite"])
def test_the_ranks_draw_once_and_rank_0_reports(is_stored, tmp_path):
    def objective(trial):
        drawn = trial.suggest_float("lr", 0, 1), trial.suggest_categorical("kind", "abcdefgh")
        time.sleep(0.1 * (rank() == 0))
        for step in range(2):
            trial.report(10 * rank() + step, step)
        trial.set_user_attr("by", rank())
        assert isinstance(trial, optuna.Trial) and tuple(trial.params.values()) == drawn
        assert b"torchferry" not in pickle.dumps(trial)
        return drawn, trial

    study = optuna.create_study(storage=f"sqlite:///{tmp_path}/study" if is_stored else None)
    trial = study.ask()
    width = trial.suggest_int("width", 1, 1000)
    assert torchferry.launch(lambda: trial.suggest_int("width", 1, 1000), nprocs=2) == [width] * 2
    first, second = torchferry.launch(objective, trial := study.ask(), nprocs=2)
    record = study.tell(trial, 0.0)
    assert first == second == (tuple(record.params.values()), trial)
    assert (record.intermediate_values, record.user_attrs) == ({0: 0, 1: 1}, {"by": 0})
    if is_stored:
        optuna.delete_study(study_name=study.study_name, storage=study._storage)
        study._storage.remove_session()
        study._storage._backend.engine.dispose()


def test_all_ranks_are_pruned_at_the_same_step():
    def fit(trial):
        for step in range(5):
            if rank() == 0:
                trial.report(step, step)
            is_pruned = trial.should_prune()
            torchferry.gather([is_pruned])  # it would hang if only one rank had left
            if is_pruned:
                raise optuna.TrialPruned

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=1.5))
    study.optimize(lambda trial: torchferry.launch(fit, trial, nprocs=2, timeout=60), n_trials=1)
    assert study.trials[0].state is optuna.trial.TrialState.PRUNED
