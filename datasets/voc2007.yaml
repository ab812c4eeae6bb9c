# PASCAL VOC2007 (Everingham, Van Gool, Williams, Winn and Zisserman).
# The images come from Flickr and remain under their owners' terms.
root: VOCdevkit/VOC2007
archives:
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtrainval_06-Nov-2007.tar
    checksum: md5:c52e279531787c972589f7e41ab4ae64
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2007/VOCtest_06-Nov-2007.tar
    checksum: md5:b6e924de25625d8de591ea690078ad9f
