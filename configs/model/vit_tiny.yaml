name: vit_tiny_patch16_224
