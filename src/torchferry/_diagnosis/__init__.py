"""The report as data, and its renderings."""

import pickle


class CrossingError(pickle.PicklingError):
    pass
