#pragma once

#include <vector>

#include <google/protobuf/message.h>

namespace muster::server {

inline constexpr size_t kPieceBytes = size_t{256} * 1024;

// Cuts a message into pieces that give it back when merged in order. The first piece keeps all
// fields but the lists of messages, which are dealt out so that no piece is far over kPieceBytes.
template <typename Message>
std::vector<Message> CutIntoPieces(Message whole) {
  using google::protobuf::FieldDescriptor;
  const google::protobuf::Reflection& reflection = *Message::GetReflection();
  std::vector<const FieldDescriptor*> lists;
  reflection.ListFields(whole, &lists);
  std::erase_if(lists, [](const FieldDescriptor* field) {
    return !field->is_repeated() || field->message_type() == nullptr;
  });
  Message items;
  reflection.SwapFields(&whole, &items, lists);

  size_t bytes = whole.ByteSizeLong();
  std::vector<Message> pieces;
  pieces.push_back(std::move(whole));
  for (const FieldDescriptor* list : lists) {
    for (int i = 0; i < reflection.FieldSize(items, list); ++i) {
      if (bytes >= kPieceBytes) {
        pieces.emplace_back();
        bytes = 0;
      }
      google::protobuf::Message* item = reflection.MutableRepeatedMessage(&items, list, i);
      bytes += item->ByteSizeLong() + 2;  // With its tag and length.
      item->GetReflection()->Swap(item, reflection.AddMessage(&pieces.back(), list));
    }
  }
  return pieces;
}

}  // namespace muster::server
