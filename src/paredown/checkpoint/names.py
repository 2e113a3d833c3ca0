"""The names under which a model's parameters are found in its files."""

import re

from paredown.checkpoint.layouts import Layout, Origin
from paredown.structure import Structure


class Names:
    def __init__(self, structure: Structure, layout: Layout | None) -> None:
        self.structure, self.layout = structure, layout
        self.present = {structure.family.stored_name(name): name for name in structure.weights}
        self.twins = {self.origin(name).name: self.origin(owner).name for name, owner in structure.tied.items()}

    def origin(self, name: str) -> Origin:
        return self.layout.origin(name, self.structure.config) if self.layout else Origin(name, lambda tensor: tensor)

    def modern(self, key: str) -> str:
        """GPT-2 was published without its head, and so without a prefix. BERT's norms once had other names."""
        key = key.replace("_orig_mod.", "")  # which torch.compile adds
        if self.layout:
            return key
        key = key.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        llava = re.sub(r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower.", key)  # by its age
        names = (
            self.present.get(each, each) for each in (f"{self.structure.kind.base_model_prefix}.{key}", llava, key)
        )
        return next((name for name in names if name in self.structure.weights), key)
