"""torchao's linear layers, with int8 weights and each token quantised as it comes, under Inductor."""

from importlib import import_module

from torch._inductor import config as inductor_config
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

from stretto.bench import machine
from stretto.bench.engines.inductor import Inductor
from stretto.bench.engines.saturation import needs_seven_bit_weights
from stretto.bench.job import Job


class TorchAo(Inductor):
    def __init__(self, job: Job, part: str) -> None:
        super().__init__(job, part)
        if not machine.has_products(self.dtype):
            self.dtype = "float32"  # or attention and convolutions would be emulated

    def convert(self) -> None:
        # This registers the passes that give the products to oneDNN, with packed weights and fused epilogues.
        import_module("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")
        super().convert()
        config = Int8DynamicActivationInt8WeightConfig(reduce_range=needs_seven_bit_weights(self.job))
        quantize_(self.module, config)
        inductor_config.freezing_discard_parameters = False  # it cannot discard torchao's tensor subclass

    def arithmetic(self) -> dict[str, float]:
        return {"int8": 1.0}


ENGINE = TorchAo
