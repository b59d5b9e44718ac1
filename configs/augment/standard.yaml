defaults: [crop_flip, _self_]

rand_augment: rand-m9-mstd0.5-inc1
mixup: 0.2
cutmix: 1.0
