# 4 layers of width 64 on 28-pixel images, for the bundled sample.
name: vit_micro
