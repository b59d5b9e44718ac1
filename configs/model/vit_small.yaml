name: vit_small_patch16_224
