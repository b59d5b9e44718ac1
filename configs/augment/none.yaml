min_crop_area: null  # random resized crop; null: the evaluation crop
flip: 0.0
rand_augment: null  # a timm policy, such as rand-m9-mstd0.5-inc1
erase: 0.0
mixup: 0.0  # with both, each step draws one of the two
cutmix: 0.0
label_smoothing: 0.0
repeats: 1  # differently augmented copies of each image in a batch
