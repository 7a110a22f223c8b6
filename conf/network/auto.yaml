encoder: auto # small_cnn for images, mlp for the rest
hidden: null # the encoder's usual dense layers
head_hidden: []
layer_norm: true
precision: float32
