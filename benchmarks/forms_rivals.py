"""DeepXDE and PySINDy on the tables of forms_cases.py. Run it where they are installed; it needs no ratelaw.

python benchmarks/forms_rivals.py deepxde
python benchmarks/forms_rivals.py pysindy
"""

import argparse
import os
import time
import warnings

import numpy as np
from forms_cases import DEVELOPMENT, NOISE_LEVELS, sample_shock_points

# PySINDy's names for the true terms.
TRUE_TERMS = {"burgers": {"u_11", "uu_1"}, "fisher-kpp": {"u_11", "u", "u^2"}, "advection-diffusion": {"u_11", "u_1"}}


def run_deepxde(seconds):
    """The network and the schedule of its Burgers example, with both constants unknown as in its inverse examples."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde as dde
    import torch

    torch.set_num_threads(1)
    dde.config.set_random_seed(0)
    table = sample_shock_points()
    points, a, log_nu = table[["x", "t"]].to_numpy(), dde.Variable(0.0), dde.Variable(-6.0)  # Raissi's guesses

    def compute_residual(x, u):
        u_x, u_t = (dde.grad.jacobian(u, x, j=j) for j in (0, 1))
        return u_t + a * u * u_x - torch.exp(log_nu) * dde.grad.hessian(u, x, i=0, j=0)

    domain = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 0.99))
    conditions = [
        dde.icbc.DirichletBC(domain, lambda x: 0, lambda _, is_on_boundary: is_on_boundary),
        dde.icbc.IC(domain, lambda x: -np.sin(np.pi * x[:, :1]), lambda _, is_on_boundary: is_on_boundary),
        dde.icbc.PointSetBC(points, table[["u"]].to_numpy()),
    ]
    data = dde.data.TimePDE(domain, compute_residual, conditions, 2540, 80, 160, anchors=points)
    model = dde.Model(data, dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal"))

    class ProgressCallback(dde.callbacks.Callback):
        next_report_time, deadline = 0.0, 0.0  # in CPU seconds

        def on_epoch_end(self):
            if (now := time.process_time()) > self.next_report_time:
                errors = 100 * (a.item() - 1), 100 * (np.exp(log_nu.item()) * np.pi / 0.01 - 1)
                print(
                    f"{now:.0f} s, step {model.train_state.step}: a {errors[0]:+.2f}%, nu {errors[1]:+.2f}%", flush=True
                )
                self.next_report_time = now + seconds / 20
            model.stop_training = now > self.deadline

    callback = ProgressCallback()
    callback.deadline = seconds / 3
    model.compile("adam", lr=1e-3, external_trainable_variables=[a, log_nu], verbose=0)
    model.train(iterations=15000, callbacks=[callback], verbose=0)
    callback.deadline, dde.optimizers.LBFGS_options["iter_per_step"] = seconds, 200
    model.compile("L-BFGS", external_trainable_variables=[a, log_nu], verbose=0)
    model.train(callbacks=[callback], verbose=0)
    callback.next_report_time = 0.0
    callback.on_epoch_end()


def run_pysindy(seed_count):
    """Count the seeds with exact terms under the best of 114 settings, and under any. Selecting one needs the truth."""
    import pysindy as ps

    for name, true_terms in TRUE_TERMS.items():
        for noise in NOISE_LEVELS:
            successes = {}
            for seed in range(seed_count):
                values = DEVELOPMENT[name].sample_table(seed, noise).pivot(index="x", columns="t", values="u")
                grid = np.stack(np.meshgrid(values.index, values.columns, indexing="ij"), -1)
                for subdomain_divisor in (20, 8, 4):  # the first is its default
                    np.random.seed(seed)
                    library = ps.WeakPDELibrary(
                        function_library=ps.PolynomialLibrary(2, include_bias=False),
                        derivative_order=2,
                        spatiotemporal_grid=grid,
                        H_xt=np.ptp(grid, axis=(0, 1)) / subdomain_divisor,
                        K=300,
                    )
                    field = ps.AxesArray(values.to_numpy()[..., None], {"ax_spatial": [0], "ax_time": 1, "ax_coord": 2})
                    columns = np.asarray(library.fit_transform([field])[0])
                    derivatives, names = (
                        np.asarray(library.convert_u_dot_integral(field)),
                        library.get_feature_names(["u"]),
                    )
                    for is_scaled in (False, True):
                        for threshold in np.geomspace(1e-3, 1, 19):
                            scaled_threshold = threshold * (np.linalg.norm(derivatives) if is_scaled else 1)
                            fit = ps.STLSQ(scaled_threshold, alpha=1e-12, normalize_columns=is_scaled).fit(
                                columns, derivatives
                            )
                            if {term for term, weight in zip(names, fit.coef_[0], strict=True) if weight} == true_terms:
                                successes.setdefault((subdomain_divisor, is_scaled, threshold), set()).add(seed)
            best_setting_count = max(map(len, successes.values()), default=0)
            any_setting_count = len(set().union(*successes.values()))
            print(
                f"{name}, noise {noise:.0%}: of {seed_count}, {best_setting_count} with one setting, "
                f"{any_setting_count} with any",
                flush=True,
            )
            if 2 * best_setting_count <= seed_count:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["deepxde", "pysindy"])
    parser.add_argument("--seconds", type=float, default=400)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.peer == "deepxde":
        run_deepxde(options.seconds)
    else:
        run_pysindy(options.seeds)
