"""Four regressions in scikit-learn, scored on held-out rows.

The data are simulated: 30 collinear columns driven by 3 factors, and a few gross errors in the
training responses.
"""

import numpy as np
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxlsq.sklearn import PCR, LinearRegression, Ridge, RobustRegression

rng = np.random.default_rng(0)
factors = rng.normal(size=(400, 3))
X = factors @ rng.normal(size=(3, 30)) + 0.1 * rng.normal(size=(400, 30))
y = factors @ [3, -2, 1] + rng.normal(size=400)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.25, random_state=0)
y_train[:8] += 25

models = {
    "least squares": LinearRegression(),
    "ridge, alpha by GCV": make_pipeline(StandardScaler(), Ridge(alpha="gcv")),
    "PCR, size by cross-validation": GridSearchCV(PCR(), {"n_components": range(1, 7)}),
    "robust (MM)": RobustRegression(),
}
print(f"{'':30}{'test MSE':>10}{'test R²':>10}")
errors = {}
for name, model in models.items():
    model.fit(X_train, y_train)
    errors[name] = mean_squared_error(y_test, model.predict(X_test))
    print(f"{name:30}{errors[name]:10.3f}{model.score(X_test, y_test):10.3f}")
