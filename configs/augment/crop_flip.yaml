defaults: [none, _self_]

min_crop_area: 0.08
flip: 0.5
label_smoothing: 0.1
