"""Small convolutional classifiers: LeNet-5, and the ResNets that He et al. (2016) made for CIFAR."""

import itertools
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput


class LeNetConfig(PreTrainedConfig):
    model_type = "paredown_lenet"

    hidden_sizes: Any = (6, 16, 120, 84)
    num_channels: int = 1
    image_size: Any = 32  # or height and width


class CifarResNetConfig(PreTrainedConfig):
    model_type = "paredown_cifar_resnet"

    depths: Any = (3, 3, 3)
    hidden_sizes: Any = (16, 32, 64)
    num_channels: int = 3


class _ConvNet(PreTrainedModel):
    main_input_name = "pixel_values"

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Conv2d | nn.Linear):
            module.reset_parameters()


class _Filters(nn.Conv2d):
    def forward(self, pixels: Tensor) -> Tensor:
        return max_pool2d(super().forward(pixels), 2).relu()


class LeNet(_ConvNet):
    """Its third convolution covers all that is left of the image, and so is a linear layer."""

    config_class = LeNetConfig

    def __init__(self, config: LeNetConfig) -> None:
        super().__init__(config)
        first, second, third, fourth = config.hidden_sizes
        sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        height, width = (((side - 4) // 2 - 4) // 2 for side in sides)
        if min(height, width) < 1:
            raise ValueError("LeNet needs images of at least 16 by 16 pixels")
        self.conv1, self.conv2 = _Filters(config.num_channels, first, 5), _Filters(first, second, 5)
        self.conv3, self.hidden = nn.Linear(second * height * width, third), nn.Linear(third, fourth)
        self.linear = nn.Linear(fourth, config.num_labels)
        self.post_init()

    def forward(self, pixel_values: Tensor) -> Any:
        maps = self.conv2(self.conv1(pixel_values)).flatten(1)
        return ImageClassifierOutput(logits=self.linear(self.hidden(self.conv3(maps).relu()).relu()))


class _Residual(nn.Module):
    """The shortcut has no weights: it skips pixels, and adds channels of zeros on both sides."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.stride, self.added = stride, outputs - inputs

    def forward(self, maps: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu_()))
        if self.stride > 1:
            sides = self.added // 2, self.added - self.added // 2
            maps = pad(maps[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, *sides))
        return change.add_(maps).relu_()


class CifarResNet(_ConvNet):
    config_class = CifarResNetConfig

    def __init__(self, config: CifarResNetConfig) -> None:
        super().__init__(config)
        widths = config.hidden_sizes
        self.conv1, self.bn1 = nn.Conv2d(config.num_channels, widths[0], 3, 1, 1, bias=False), nn.BatchNorm2d(widths[0])
        stages = zip(itertools.pairwise([widths[0], *widths]), config.depths, strict=True)
        for number, ((inputs, outputs), depth) in enumerate(stages, 1):
            later = (_Residual(outputs, outputs, 1) for _ in range(depth - 1))
            self.add_module(f"layer{number}", nn.Sequential(_Residual(inputs, outputs, min(number, 2)), *later))
        self.linear = nn.Linear(widths[-1], config.num_labels)
        self.post_init()

    def forward(self, pixel_values: Tensor) -> Any:
        maps = self.bn1(self.conv1(pixel_values)).relu_()
        for number in range(len(self.config.depths)):
            maps = self.get_submodule(f"layer{number + 1}")(maps)
        return ImageClassifierOutput(logits=self.linear(maps.mean((2, 3))))
