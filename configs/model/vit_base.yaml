name: vit_base_patch16_224
