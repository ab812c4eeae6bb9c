# COCO 2014 (Lin et al.). The labels are CC BY 4.0; the images remain under Flickr's terms.
archives:
  - url: http://images.cocodataset.org/annotations/annotations_trainval2014.zip
    checksum: md5:0a379cfc70b0e71301e0f377548639bd
  - url: http://images.cocodataset.org/zips/train2014.zip
    checksum: md5:0da8c0bd3d6becc4dcb32757491aca88
  - url: http://images.cocodataset.org/zips/val2014.zip
    checksum: md5:a3d79f5ed8d289b7a7554ce06a5782b3
