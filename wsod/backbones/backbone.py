"""Backbones: timm ViTs, ResNets and VGGs that map pixels to a feature grid."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

import timm
import torch
import torch.nn.functional as F
from huggingface_hub import constants as hub_constants
from timm.models import VGG, ResNet, VisionTransformer
from torch import Tensor, nn

from wsod.errors import WsodError

MAX_HUB_TIMEOUT = 86_400  # seconds
VIT_FAMILIES = "vision_transformer", "deit"
EARLIER_DEPTH = 5 / 6  # the fraction of a ViT's blocks that precede its ``earlier`` tokens


class BackboneFeatures(NamedTuple):
    maps: Tensor  # [B,H,W,D]
    summary: Tensor  # [B,2D]: the class token (or else each channel's maximum), then the mean
    earlier: Tensor | None  # [B,H,W,D]: a ViT's layer-normalized patch tokens at EARLIER_DEPTH

    @property
    def concatenated_tokens(self) -> Tensor:
        """The dense head's input, [B,T,D] or from a ViT [B,T,2D]."""
        maps = self.maps if self.earlier is None else torch.cat([self.maps, self.earlier], -1)
        return maps.flatten(1, 2)


def get_model_family(name: str) -> str:
    """Return the name of the timm module that defines the model ``name``."""
    if not timm.is_model(name):
        raise WsodError(f"timm has no model '{name}', and it is not an encoder directory")
    return timm.models.model_entrypoint(name).__module__.rpartition(".")[2]


def create_network(name: str, pretrained: bool = False, seed: int = 0, dense: bool = True) -> Any:
    """Create a timm network without its classifier.

    With ``dense``, a ResNet's last stage has stride 1 and no dilation. Without it, as in
    pretraining, the ResNet is unchanged and a VGG is refused.
    """
    family = get_model_family(name)
    options: dict[str, Any] = {}
    if family in VIT_FAMILIES:
        options["dynamic_img_size"] = True
    elif family == "resnet":
        options["output_stride"] = 16 if dense else 32
    elif family != "vgg" or not dense:
        raise WsodError(f"backbone '{name}' is not a ResNet, a plain ViT or, for detection, a VGG")
    # The hub's HTTP client passes this to poll(), which overflows above 24 days.
    hub_constants.HF_HUB_ETAG_TIMEOUT = min(hub_constants.HF_HUB_ETAG_TIMEOUT, MAX_HUB_TIMEOUT)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            network = timm.create_model(name, pretrained, num_classes=0, **options)
    except (OSError, RuntimeError) as error:
        raise WsodError(f"could not load backbone '{name}': {error}") from error
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and layer.dilation == (2, 2):
            layer.dilation = 1, 1
            layer.padding = (layer.kernel_size[0] // 2,) * 2
    return network


class PixelNetwork(nn.Module):
    """A timm network as ``body``, with the statistics that normalize its input."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.body = network
        self.mean = nn.Buffer(255 * torch.tensor(network.pretrained_cfg["mean"]))
        self.std = nn.Buffer(255 * torch.tensor(network.pretrained_cfg["std"]))

    def normalize_pixels(self, pixels: Tensor) -> Tensor:
        """Map RGB [B,H,W,3], from 0 to 255, to a channels-last [B,3,H,W]."""
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)


def _find_pool_indices(layers: nn.Sequential) -> list[int]:
    return [index for index, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]


def _dilate_vgg(layers: nn.Sequential) -> nn.Sequential:
    """Drop the last two poolings, and dilate the convolutions between them, for stride 8."""
    *_, pool4, pool5 = _find_pool_indices(layers)
    for layer in layers[pool4:pool5]:
        if isinstance(layer, nn.Conv2d):
            layer.dilation = layer.padding = (2, 2)
    return layers[:pool4] + layers[pool4 + 1 : pool5]


def _run_vgg(layers: nn.Sequential, x: Tensor) -> Tensor:
    """Under CUDA autocast, fuse each convolution that needs no gradient with its bias and ReLU."""
    has_batch_norm = isinstance(layers[1], nn.BatchNorm2d)
    can_fuse = x.is_cuda and torch.is_autocast_enabled("cuda") and not has_batch_norm
    remaining_layers: Any = iter(layers)
    for layer in remaining_layers:
        if (
            can_fuse
            and isinstance(layer, nn.Conv2d)
            and not (torch.is_grad_enabled() and layer.weight.requires_grad)
        ):
            assert layer.bias is not None
            x = torch.cudnn_convolution_relu(
                x.bfloat16(),
                layer.weight.bfloat16(),
                layer.bias.bfloat16(),
                layer.stride,
                layer.padding,  # type: ignore[arg-type]
                layer.dilation,
                groups=1,
            )
            next(remaining_layers)  # skip the ReLU
        else:
            x = layer(x)
    return x


class Backbone(PixelNetwork):
    """A network from ``create_network`` as a feature extractor, initially frozen."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self.width: int = network.num_features
        self.stride = 16
        if isinstance(network, VGG):
            self.body = _dilate_vgg(network.features)
            self.stride = 8
        elif isinstance(network, VisionTransformer):
            self.stride = network.patch_embed.patch_size[0]
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode: a worker's batch is too small to estimate batch statistics."""
        return super().train(False)

    def unfreeze_layers(self, block_count: int = 0) -> None:
        """Make the last ``block_count`` blocks trainable; with 0, all but the earliest layers."""
        body = self.body
        if isinstance(body, VisionTransformer):
            blocks = [body.blocks[-block_count:], body.norm]
        elif isinstance(body, ResNet):
            blocks = [body.layer2, body.layer3, body.layer4][-block_count:]
        else:
            blocks = [body[_find_pool_indices(body)[1:][-block_count:][0] :]]
        for layer in nn.ModuleList(blocks).modules():
            layer.requires_grad_(not isinstance(layer, nn.BatchNorm2d))

    def fix_input_size(self, width: int, height: int) -> None:
        """Resample a ViT's position embedding in place, for inputs of this size only."""
        if isinstance(self.body, VisionTransformer):
            self.body.set_input_size((height, width))

    def cache_position_embeddings(self) -> None:
        """Resample a frozen ViT's position embedding once per grid size, not once per call.

        timm has no public hook for this, so it replaces the private ``_pos_embed``. That method
        prepends the prefix tokens and adds the embedding, so its output for zeros is the addend.
        """
        body = self.body
        if isinstance(body, VisionTransformer):
            embed_positions = body._pos_embed
            get_addend = lru_cache(32)(lambda *grid: embed_positions(self.mean.new_zeros(1, *grid)))
            padding = 0, 0, body.num_prefix_tokens, 0
            body._pos_embed = lambda x: F.pad(x.flatten(1, 2), padding) + get_addend(*x.shape[1:])  # type: ignore[method-assign]

    def forward(self, pixels: Tensor) -> BackboneFeatures:
        """Encode RGB ``pixels`` [B,H,W,3], 0 to 255. H and W must be multiples of the stride."""
        x = self.normalize_pixels(pixels)
        body = self.body
        global_token = earlier = None
        if isinstance(body, VisionTransformer):
            block_index = int(EARLIER_DEPTH * len(body.blocks)) - 1
            grid_shape = x.shape[2] // self.stride, -1
            outputs: Any = body.forward_intermediates(x, [block_index], output_fmt="NLC")
            tokens, [earlier_tokens] = outputs
            maps = tokens[:, body.num_prefix_tokens :].unflatten(1, grid_shape)
            earlier = F.layer_norm(earlier_tokens, [self.width]).unflatten(1, grid_shape)
            if body.has_class_token:
                global_token = tokens[:, 0]
        else:
            maps = body.forward_features(x) if isinstance(body, ResNet) else _run_vgg(body, x)
            maps = maps.permute(0, 2, 3, 1)
        if global_token is None:
            global_token = maps.amax((1, 2))
        return BackboneFeatures(maps, torch.cat([global_token, maps.mean((1, 2))], 1), earlier)


def extract_fc_weights(network: Any) -> dict[str, Tensor]:
    """Return a VGG's fc6 and fc7 under the WSTDN head's keys, for channels-last input."""
    fc6, fc7 = network.pre_logits.fc1, network.pre_logits.fc2
    return {
        "embed.0.weight": fc6.weight.permute(0, 2, 3, 1).flatten(1),
        "embed.0.bias": fc6.bias,
        "embed.2.weight": fc7.weight.flatten(1),
        "embed.2.bias": fc7.bias,
    }
