"""Classify a picture with ResNet-18, and save a map of the pixels that the answer depends on."""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import compiled_grad as torch
from compiled_grad import nn

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE, MEAN, DEVIATION = 224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample: nn.Module = nn.Identity()
        if stride != 1:
            self.downsample = nn.Sequential(convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x):
        identity = self.downsample(x)
        out = self.relu(self.bn1(self.conv1(x)))
        out = self.bn2(self.conv2(out))
        out += identity
        return self.relu(out)


class ResNet18(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, padding=1)
        self.layer1 = nn.Sequential(Block(64, 64), Block(64, 64))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x):
        x = self.pool(self.relu(self.bn1(self.conv1(x))))
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def pretrained():
    model = ResNet18()
    model.load_state_dict(torch.load(hf_hub_download(REPOSITORY, "model.safetensors")))
    return model


def read_picture(path):
    """The square in the middle, as the model saw its training pictures: [1, 3, SIZE, SIZE]."""
    with Image.open(path) as picture:
        square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (SIZE, SIZE))
    pixels = (np.asarray(square) / 255 - MEAN) / DEVIATION
    return torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--output", default="saliency.png")
    options = parser.parse_args(arguments)
    try:
        picture, model = read_picture(options.picture), pretrained().eval().requires_grad_(False)
    except OSError as error:
        parser.error(str(error))

    @torch.compile
    def classify(picture):
        logits = model(picture)[0]
        (gradient,) = torch.autograd.grad(logits.max(), picture)
        saliency = gradient[0].abs().amax(0)
        return logits.detach().softmax(0), saliency / saliency.max()

    chances, saliency = classify(picture.requires_grad_())
    for chance, label in zip(*chances.topk(5)):
        print(f"ImageNet class {label.item()}: {chance.item():.1%}")
    Image.fromarray((saliency.sqrt() * 255).byte().numpy()).save(options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
