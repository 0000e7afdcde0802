"""A NumPyClient as the Client that Flower calls."""

from flwr.client import Client, NumPyClient
from flwr.common import (
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    GetParametersIns,
    GetParametersRes,
    GetPropertiesIns,
    GetPropertiesRes,
    ndarrays_to_parameters,
)

from drf_flower.flower.records import OK, read_arrays


class ClassicClient(Client):
    """Flower's own wrapper of `numpy_client`, except that `read_arrays` reads the requests."""

    def __init__(self, numpy_client: NumPyClient) -> None:
        self.numpy_client = numpy_client

    def fit(self, ins: FitIns) -> FitRes:
        """The client's `fit` for the instruction `ins`."""
        request = read_arrays(ins.parameters.tensors)
        arrays, n_examples, metrics = self.numpy_client.fit(request, ins.config)
        return FitRes(OK, ndarrays_to_parameters(arrays), n_examples, metrics)

    def evaluate(self, ins: EvaluateIns) -> EvaluateRes:
        """The client's `evaluate` for the instruction `ins`."""
        request = read_arrays(ins.parameters.tensors)
        return EvaluateRes(OK, *self.numpy_client.evaluate(request, ins.config))

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        """As Flower answers `ins`. No strategy of ours asks, but a user's subclass may answer."""
        return NumPyClient.to_client(self.numpy_client).get_properties(ins)

    def get_parameters(self, ins: GetParametersIns) -> GetParametersRes:
        """As Flower answers `ins`."""
        return NumPyClient.to_client(self.numpy_client).get_parameters(ins)
