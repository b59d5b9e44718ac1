from vitmask.data.classes import imagenet_classes as imagenet_classes  # FORWARD
