# PASCAL VOC2012's trainval (Everingham, Van Gool, Williams, Winn and Zisserman).
# The images come from Flickr and remain under their owners' terms. Test labels are not public.
root: VOCdevkit/VOC2012
archives:
  - url: https://thor.robots.ox.ac.uk/pascal/VOC/voc2012/VOCtrainval_11-May-2012.tar
    checksum: md5:6cd6e144f989b92b3379bac3b3de84fd
