encoder: auto # small_cnn for most images, mlp for the rest
conv_filters: null # [[filters, kernel, stride], ...] in place of the encoder's own
pooled_filters: null # [filters, kernel, stride], whose maxima over the image join the features
keypoints: null # [filters, kernel, stride], whose positions in the image join the features
halve_images: false
subtract_background: false
hidden: null # the encoder's usual dense layers
head_hidden: []
layer_norm: true
precision: float32
_target_: null # a subclass of rlpipe.Network, in place of the encoder
kwargs: {}
